"""The report on a fitted table."""

"""Go from a table as someone saved it to numbers, and back to predictions."""

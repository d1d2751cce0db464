"""From a table as someone saved it to numbers, and back to predictions."""

"""Turn a table's typed values into the terms of a design matrix."""

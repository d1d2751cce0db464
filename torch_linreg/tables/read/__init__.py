"""Read the bytes of a file, or a DataFrame, as a table of cells."""

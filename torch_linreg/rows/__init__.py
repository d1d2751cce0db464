"""The rows that `fit` reads: one protocol, met by arrays and by streams."""

"""Read a fitted table again, for its standard errors, its diagnostics and its holdout."""

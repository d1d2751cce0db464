"""What another reading of a fitted table says: of its errors, its rows and its holdout."""

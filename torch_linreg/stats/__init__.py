"""What a solution says beyond its coefficients: variances, tests and intervals."""

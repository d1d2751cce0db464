"""Check autograd and a formula against numerical differences, and name the mistake."""

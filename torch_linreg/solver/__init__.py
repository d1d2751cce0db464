"""The parts that `fit` gives the loop. Read driver.py first, and then convex.py or squares.py."""

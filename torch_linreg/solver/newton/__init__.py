"""The exact fit of any convex cost: the same loop, with each row's curvature from autograd."""

"""Choose a penalty by cross-validation, along a path from the strongest to the weakest."""

"""Where the batches of `train` come from, and how they reach the model."""

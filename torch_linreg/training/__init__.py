"""`train`, its batches, and the wrappers that guard, share and save its loop."""

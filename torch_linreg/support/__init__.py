"""What any part may need: tensors, devices, ranks, threads, files and text."""

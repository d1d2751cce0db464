"""What `fit` gives the loop: batches of rows, standard units, a whitened step, a stopping rule."""

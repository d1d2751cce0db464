"""What `fit` gives the loop: chunks of rows, standard units, a whitened step, a stopping rule."""

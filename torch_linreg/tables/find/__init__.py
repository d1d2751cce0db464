"""Find a table among the titles and notes around it."""

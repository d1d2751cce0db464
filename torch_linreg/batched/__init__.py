"""The parts of `solve`: its inputs, its coordinates, the search for its minima, and its result."""

"""Ways of condensing rows into Sums, one to a file. `Arrays.sums` picks among them."""

"""Ways of reading all the rows once, one to a file. choice.py picks among them."""

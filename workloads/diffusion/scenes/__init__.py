"""This package holds the trained weights of `pixart_mini`, and the code that trained them."""

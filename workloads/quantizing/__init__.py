"""This package runs the blocks' matrix products in a narrower number format than the model's dtype."""

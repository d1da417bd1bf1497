"""This package makes self-attention sparse: a query attends to only some of the keys."""

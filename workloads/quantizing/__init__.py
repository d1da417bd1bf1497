"""Number formats for the blocks' matrix products, narrower than the model's dtype."""

"""Step caches: a step that is much like the last adds what the blocks added then, and does not run them."""

"""What each node can do, before GPU hours are spent on it."""

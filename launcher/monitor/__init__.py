"""What the launcher does while jobs run: hold the folder's lock, and show progress."""

"""The sweep folder: its files, their format, and each point's state."""

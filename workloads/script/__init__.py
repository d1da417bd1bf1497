"""This package runs a user's script, module or command unchanged, and reads the figures that it reports."""

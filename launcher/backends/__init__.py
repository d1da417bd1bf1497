"""This package defines what a backend must do, and has the local and the forecast backend."""

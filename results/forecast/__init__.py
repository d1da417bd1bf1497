"""This package reads the folder of a forecast, and measures how well it predicted a real sweep."""

"""This package finds a model's files on disk or on the hub, and loads the weights that a rank holds."""

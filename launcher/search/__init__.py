"""This package is the search behind `tune`. It plans points, passes them to `run`, and reads the rows."""

"""This package has an adapter for each built-in model. docs/extending.md shows how to add one."""

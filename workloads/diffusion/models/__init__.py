"""One adapter a model. docs/models.md shows how to add one."""

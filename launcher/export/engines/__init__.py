"""Each module of this package is an `Engine`, and is listed in `page.ENGINES`."""

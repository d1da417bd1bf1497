"""One module an engine. Each is an `Engine`, and has a line in `page.ENGINES`."""

"""From files on disk or on the hub to the weights that a rank holds."""

"""A many-rank point, forecast by one process: trace each role, then play all ranks over a link model."""

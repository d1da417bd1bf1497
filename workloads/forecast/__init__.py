"""A many-rank point, forecast by one process: rehearse each role, then play all ranks over a link model."""

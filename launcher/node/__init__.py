"""What runs beside the ranks on a compute node: the runner, its agent and the fork server."""

"""This package has what runs beside the ranks on a compute node: the runner, its agent and a fork server."""

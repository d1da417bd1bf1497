"""This module defines the base classes of the errors that shardsweep raises for its user."""


class ShardsweepError(Exception):
    """A ShardsweepError is an error that the user can fix. Its message is one line that names the cause."""


class SchedulerError(ShardsweepError):
    """A SchedulerError means that a job scheduler was unreachable or refused a request.

    It says nothing about the state of any job.
    """

"""The base of every error that shardsweep raises for its user."""


class ShardsweepError(Exception):
    """The message is one line that names the cause."""


class SchedulerError(ShardsweepError):
    """A job scheduler could not be asked, or said no. That is no news of any job."""

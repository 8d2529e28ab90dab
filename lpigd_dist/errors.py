"""The errors, by whose fault they are."""


class LpigdError(Exception):
    """The base of every error that this package raises on purpose."""


class JobError(LpigdError):
    """The job or its data is wrong: fix the input."""


class OracleError(LpigdError):
    """The user's function failed."""


class WorkerError(LpigdError):
    """The machines failed."""

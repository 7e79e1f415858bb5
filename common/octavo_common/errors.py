"""The errors that reach a user as one clear line."""


class FatalError(Exception):
    """A process cannot start or go on. The message names the cause, and any fix."""


def first_line(error: BaseException) -> str:
    """Libraries explain at length; their first line names the cause."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)

"""Errors that are shown to the user as one line, without a traceback."""


class FatalError(Exception):
    """A process cannot start or continue. The message names the cause, and any fix."""


def first_line(error: BaseException) -> str:
    """Returns the first non-blank line of an error's message, or else the name of its type."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)

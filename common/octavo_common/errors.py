"""Errors that are shown to the user as one line, without a traceback."""

from collections.abc import Collection

from octavo_common.options import environment_name


class FatalError(Exception):
    """A process cannot start or continue. The message names the cause, and any fix."""


class OptionError(FatalError):
    """An option's value is not valid."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{environment_name(name)}: {cause}")
        self.name = name
        self.cause = cause


def first_line(error: BaseException) -> str:
    """Returns the first non-blank line of an error's message, or else the name of its type."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


def check_one_of(kind: str, value: object, supported: Collection[object]) -> None:
    """Refuses a setting by name, unless it is among the supported ones."""
    if value not in supported:
        names = list(map(str, supported))
        shown = f"{value!r}, as text," if value in names else value
        raise FatalError(f"the {kind} {shown} is not supported; these are: {', '.join(names)}")

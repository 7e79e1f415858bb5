"""A request that has passed validation, as a front end keeps it."""

from dataclasses import dataclass

from octavo_scheduler.request import Request


@dataclass(frozen=True)
class TextRequest:
    """The request that the scheduler runs, and the parts of it that are text and so stay here."""

    core: Request
    correlation_id: str = ""
    stop_strings: tuple[str, ...] = ()

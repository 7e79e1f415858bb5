"""What a source of drafts must do."""

from abc import ABC, abstractmethod

from octavo_scheduler.core.request.draft import Draft
from octavo_scheduler.core.request.state import Sequence
from octavo_scheduler.core.step.step import Step


class Drafter(ABC):
    """A source of drafts for one worker. A drafter affects speed, and can change no answer."""

    @abstractmethod
    def propose(self, sequence: Sequence, depth: int) -> Draft | None:
        """Up to `depth` tokens to follow the sequence's last token, which may be pending."""

    def prepare(self, drafts: dict[Sequence, Draft]) -> None:  # noqa: B027
        """Hears which drafts the next step is to verify, and may shorten them."""

    def complete(self, step: Step) -> None:  # noqa: B027
        """Sees every step once it is full, and adds any work of the drafter's own."""

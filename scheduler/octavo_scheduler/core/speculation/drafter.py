"""What a drafter is, and what it gives."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.outputs import Logprobs

if TYPE_CHECKING:
    from octavo_scheduler.core.step import Step


@dataclass(eq=False)
class Draft:
    """Guesses at the tokens after a sequence's last, from their proposal to their verification."""

    group: SequenceGroup
    sequence: Sequence
    tokens: list[int]  # a draft model's are not known until the step's result arrives
    chances: list[float]  # the drafter's estimate for each token, if those before it are right
    setup_seconds: float = 0.0  # what it costs to draft for this sequence at all
    # Set when the draft joins a step.
    epoch: int = -1
    first_sample: int = 0
    # The step's unread samples: one for the position of each token, and one after the last.
    samples: deque[tuple[int, Logprobs]] = field(default_factory=deque)

    def cut_to(self, depth: int) -> None:
        del self.tokens[depth:]
        del self.chances[depth:]


class Drafter(ABC):
    """A source of drafts for one worker. It decides speed alone, and can change no answer."""

    @abstractmethod
    def propose(self, group: SequenceGroup, sequence: Sequence, depth: int) -> Draft | None:
        """Up to `depth` tokens to follow the sequence's last one, which may be pending."""

    def prepare(self, drafts: list[Draft]) -> None:  # noqa: B027
        """Hears which drafts the next step is to verify. It may cut them."""

    def complete(self, step: "Step") -> None:  # noqa: B027
        """Sees every step once it is full, and adds any work of its own."""

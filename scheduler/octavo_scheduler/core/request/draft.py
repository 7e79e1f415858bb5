"""A draft of speculative decoding."""

from collections import deque
from dataclasses import dataclass, field

from octavo_scheduler.outputs import Logprobs


@dataclass(eq=False)
class Draft:
    """Guesses at a sequence's next tokens, from their proposal to their verification."""

    tokens: list[int]  # a draft model's are placeholders until the step's result arrives
    chances: list[float]  # the drafter's estimate for each token, if the earlier ones are right
    setup_seconds: float = 0.0  # the cost of drafting for this sequence at all
    mask_steps: int = 0  # the steps that the sequence would sit out, waiting for masks
    first_sample: int = 0  # the index in its step of the sample that checks the first token
    # The samples that are still to be verified: one for each token's position, and one more.
    samples: deque[tuple[int, Logprobs]] = field(default_factory=deque)

    def cut_to(self, depth: int) -> None:
        del self.tokens[depth:]
        del self.chances[depth:]

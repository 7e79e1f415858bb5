"""A team's account, which decides whose turn it is. See policy/fair_share.py."""

from dataclasses import dataclass

# A sequence is charged this many tokens in advance while it has a place on a worker. Without the
# advance, one team would take every free slot before any of its tokens were counted.
_ADVANCE_TOKENS = 256

Turn = tuple[int, float]  # lower is admitted sooner, and preempted later


@dataclass(eq=False, slots=True)
class Account:
    """What one team has been served."""

    priority: int = 0
    token_cost: float = 1.0  # one over the team's weight
    served: float = 0.0  # the cost of its computed prompt tokens and its generated tokens
    idle: float = 0.0  # the cost of the slots that were kept empty for it while other teams waited
    num_sequences: int = 0  # that are placed or running

    @property
    def turn(self) -> Turn:
        advance = self.num_sequences * _ADVANCE_TOKENS * self.token_cost
        return self.priority, self.served + self.idle + advance

    def charge(self, num_tokens: int) -> None:
        self.served += num_tokens * self.token_cost

"""What one worker can take on, and how it is to be used."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    steps_in_flight: int = 2  # or 1; a pending token can name only the step just before
    num_swap_blocks: int = 0
    prefix_caching: bool = True
    waiting_served_ratio: float = 0.0
    max_waiting_steps: int = 20
    fingerprint: str = ""  # of its numerics

    def max_len(self, width: int = 1, prompt_len: int = 1) -> int:
        """How long `width` sequences can grow alone in the pool, if they share only the prompt."""
        shared = (prompt_len - 1) // self.block_size
        return (shared + (self.num_blocks - shared) // width) * self.block_size

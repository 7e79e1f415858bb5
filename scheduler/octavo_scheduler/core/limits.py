"""One worker's capacity, and the options that govern how it is filled."""

from dataclasses import dataclass
from functools import cached_property

from octavo_common.cache_specs import CacheSpec, FullAttention, KVLayout
from octavo_common.integers import cdiv

StepSeconds = tuple[tuple[int, float], ...]  # (rows, the seconds of such a step), by rising rows


@dataclass(frozen=True)
class Speculation:
    """How drafts are made for one worker."""

    method: str = ""  # ngram or draft; empty for none
    fixed_depth: int = 0  # if 0, the depth adapts, by the timings below
    step_seconds: StepSeconds = ()
    draft_step_seconds: StepSeconds = ()
    draft_max_len: int = 0  # the draft model's context length


@dataclass(frozen=True)
class Limits:
    """What the core may ask of one worker. Most fields are the options of the same names."""

    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    steps_in_flight: int = 2  # or 1; a pending token can refer only to the previous step
    num_swap_blocks: int = 0
    prefix_caching: bool = True
    waiting_served_ratio: float = 0.0
    max_waiting_steps: int = 20
    fingerprint: str = ""  # of the worker's weights and numerics
    speculation: Speculation = Speculation()
    kv_groups: tuple[CacheSpec, ...] = (FullAttention(),)
    state_blocks: int = 0  # this and the next are as in worker.proto's Ready
    max_state_lag: int = 0
    max_loras: int = 8

    @cached_property
    def layout(self) -> KVLayout:
        return KVLayout(
            self.kv_groups, self.block_size, self.max_num_batched_tokens, self.state_blocks
        )

    def max_len(self, width: int = 1, prompt_len: int = 1) -> int:
        """How long `width` sequences can grow in an empty pool, if they share only the prompt."""
        return self.layout.max_len(self.num_blocks, width, prompt_len)

    def in_all_layers(self, num_blocks: int) -> int:
        """Converts per-group blocks to the all-layer blocks that options and metrics report."""
        return cdiv(num_blocks, len(self.kv_groups))

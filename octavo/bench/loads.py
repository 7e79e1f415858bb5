"""The built-in workloads. Prompts are random token ids, so every engine does the same work."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

# Log-normal lengths (sigma 0.8, at most 1,024) around ShareGPT's means in the PagedAttention paper.
# fmt: off
_CHAT_PROMPTS = [
    27, 70, 173, 188, 88, 74, 375, 154, 22, 404, 228, 273, 238, 127, 117, 51,
    133, 240, 81, 257, 242, 344, 209, 162, 48, 38, 476, 27, 41, 88, 60, 102,
]
_CHAT_OUTPUTS = [
    73, 45, 210, 272, 747, 82, 1024, 259, 416, 888, 175, 177, 623, 323, 27, 213,
    123, 248, 173, 433, 164, 265, 294, 356, 167, 299, 66, 1024, 463, 37, 328, 287,
]
# fmt: on

VOCAB_SIZE = 30_000  # assumed if the server does not report one; most models have more tokens


class Job(NamedTuple):
    """One request to send: its prompt's token ids, and how many tokens to generate."""

    prompt: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Load:
    """A workload: the lengths of its requests, and of a prefix that all of them share."""

    lengths: Sequence[tuple[int, int]]  # (prompt tokens after the prefix, output tokens)
    shared_prefix: int = 0

    def jobs(
        self, rng: random.Random, count: int | None = None, vocab_size: int = VOCAB_SIZE
    ) -> list[Job]:
        """Makes `count` jobs with random prompts, cycling through `lengths` as needed."""
        ids = range(vocab_size // 30, min(vocab_size, VOCAB_SIZE))  # low ids are often special
        prefix = rng.choices(ids, k=self.shared_prefix)
        lengths = islice(cycle(self.lengths), count or len(self.lengths))
        return [Job(prefix + rng.choices(ids, k=size), out) for size, out in lengths]


LOADS = {
    "single": Load([(32, 256)]),
    "chat": Load(list(zip(_CHAT_PROMPTS, _CHAT_OUTPUTS, strict=True))),
    "prefill": Load([(1024, 1)] * 4),
    "prefix": Load([(24, 32)] * 32, shared_prefix=341),
}

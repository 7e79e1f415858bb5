"""The standard loads. Prompts are random token ids, so every engine does the same work."""

import random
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

LENGTHS = {
    "single": [(32, 256)],
    "chat": list(zip(_CHAT_PROMPTS, _CHAT_OUTPUTS, strict=True)),
}


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int


def jobs(load: str, repeat: int = 0) -> list[Job]:
    """Each `repeat` has the same lengths and other ids, so that no cache can help."""
    rng = random.Random(f"{load} {repeat}")
    return [Job(rng.choices(range(1000, 40000), k=size), out) for size, out in LENGTHS[load]]

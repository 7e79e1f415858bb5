"""Times products on a card, and tells whether another process is using that card."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from octavo_kernels.triton.kernels import spin
from octavo_kernels.triton.products import Choice, Inputs, Product

_REPLAYS = 6
_WATCHED_NANOS = 6_000_000  # a few of the time slices that a driver gives each process
_MOST_LOST_SHARE = 0.2  # a display takes less, and another model takes about half


def stopwatch(
    capture: Callable[[Callable[[], object]], Callable[[], object]],
    products: Sequence[Product],
    inputs: Inputs,
    choice: Choice,
) -> float:
    """One product's seconds, when the products run in turn from a graph, as a step's do.

    Noise only adds time, so the quickest replay counts. The card's own clock times each replay,
    which leaves out any time spent waiting for the card.
    """
    replay = capture(lambda: deque((each(inputs, choice) for each in products), maxlen=1))
    if not inputs.x.is_cuda:
        began = time.perf_counter()
        replay()
        return (time.perf_counter() - began) / len(products)
    ends = [torch.Event(enable_timing=True) for _ in range(1 + _REPLAYS)]
    for end in ends:
        replay()
        end.record()
    ends[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(ends)) / 1e3 / len(products)


def is_card_shared(device: torch.device) -> bool:
    """Whether another process is running kernels on the card now. An idle one does not count."""
    if device.type != "cuda":
        return False
    share = torch.empty(1, device=device)
    spin.lost_share[(1,)](share, _WATCHED_NANOS, num_warps=1)
    return share.item() > _MOST_LOST_SHARE

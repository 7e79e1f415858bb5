"""Keeps Python's garbage collector from pausing a busy front end."""

import asyncio
import gc
from collections.abc import Callable

_CHECK_SECONDS = 0.25


def start(count_requests: Callable[[], int]) -> None:
    """From now on, the more requests are open, the rarer full collections are.

    A full collection walks the objects of every open request, and finds little. By default there
    is one whenever the objects have grown by a quarter, so a burst of calls would cause several.
    """
    gc.freeze()  # or they would walk the tokenizer's libraries too
    young, middle, oldest = gc.get_threshold()

    def adjust() -> None:
        gc.set_threshold(young, middle, max(oldest, count_requests()))
        asyncio.get_running_loop().call_later(_CHECK_SECONDS, adjust)

    adjust()

"""Keeps Python's garbage collector from pausing a busy front end."""

import asyncio
import gc

_CHECK_SECONDS = 0.5


def start() -> None:
    """From now on, the more calls are open, the rarer full collections are.

    A full collection walks the objects of every open call, and finds little. By default there
    is one whenever the objects have grown by a quarter, so a burst of calls would cause several.
    """
    gc.freeze()  # or they would walk the tokenizer's libraries too
    young, middle, oldest = gc.get_threshold()

    def adjust() -> None:  # each call has a task, even before it is read
        gc.set_threshold(young, middle, oldest + len(asyncio.all_tasks()))
        asyncio.get_running_loop().call_later(_CHECK_SECONDS, adjust)

    adjust()

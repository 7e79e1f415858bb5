"""Keeps Python's garbage collector from pausing a busy front end."""

import asyncio
import gc

_CHECK_SECONDS = 0.5
_MAX_YOUNG_OBJECTS = 10_000  # this bounds the pause of any but a full collection


def start() -> None:
    """From now on, the more calls are open, the rarer collections are.

    A collection walks the objects of open calls, and finds little. By default there is a full one
    whenever the objects have grown by a quarter, so a burst of calls would cause several.
    """
    gc.freeze()  # or they would walk the tokenizer's libraries too
    young, middle, oldest = gc.get_threshold()

    def adjust() -> None:
        num_tasks = len(asyncio.all_tasks())  # each call has one, even before it is read
        new_young = min(young + 4 * num_tasks, _MAX_YOUNG_OBJECTS)
        gc.set_threshold(new_young, young * middle // new_young, oldest + num_tasks)
        asyncio.get_running_loop().call_later(_CHECK_SECONDS, adjust)

    adjust()

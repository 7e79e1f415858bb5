"""Keeps each turn of a front end's event loop short."""

import asyncio
from collections import deque

# grpc.aio may read only one completion in a turn, and a write or a call makes at least one. With a
# task in every turn they would pile up, and new calls would wait unseen behind them.
_TURNS_FOR_TASK = 3


class Pacer:
    """Has tasks do their next piece of work one at a time, a few turns of the event loop apart.

    Accepting a call or answering a probe takes several turns. If every stream wrote in every turn,
    those would wait for seconds. A stream that waits here loses nothing: its next message carries
    all the tokens that have come meanwhile, and a message costs far more than a token.
    """

    def __init__(self) -> None:
        self._queues: list[deque[asyncio.Future[None]]] = [deque(), deque()]
        self._urgent, self._others = self._queues
        self._is_busy = False

    async def wait(self, *, urgent: bool = False) -> None:
        """Returns at once, unless another task has just gone. Urgent ones have their own queue."""
        if not self._is_busy:
            self._is_busy = True
            self._pass_turns(_TURNS_FOR_TASK)
            return
        waiter = asyncio.get_running_loop().create_future()
        (self._urgent if urgent else self._others).append(waiter)
        await waiter

    def _pass_turns(self, count: int) -> None:
        if count:
            asyncio.get_running_loop().call_soon(self._pass_turns, count - 1)
        elif self._wake_next():
            self._pass_turns(_TURNS_FOR_TASK)
        else:
            self._is_busy = False

    def _wake_next(self) -> bool:
        """Takes from the two queues alternately, so that neither can starve the other."""
        self._queues.reverse()
        for queue in self._queues:
            while queue:
                if not (waiter := queue.popleft()).cancelled():
                    waiter.set_result(None)
                    return True
        return False

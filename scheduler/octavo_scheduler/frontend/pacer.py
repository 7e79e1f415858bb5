"""Keeps each turn of a front end's event loop short."""

import asyncio
from collections import deque

_TASKS_IN_TURN = 2


class Pacer:
    """Lets only a few tasks do their next piece of work in each turn of the event loop.

    Accepting a call or answering a probe takes several turns. If every stream wrote in every turn,
    those would wait for seconds. A stream that waits here loses nothing: its next message carries
    all the tokens that have come meanwhile, and a message costs far more than a token.
    """

    def __init__(self) -> None:
        self._urgent: deque[asyncio.Future[None]] = deque()
        self._others: deque[asyncio.Future[None]] = deque()
        self._num_let_through = 0  # in this turn

    async def wait(self, *, urgent: bool = False) -> None:
        """Returns at once, unless this turn is full. Urgent tasks have a queue of their own."""
        if self._num_let_through < _TASKS_IN_TURN:
            self._count_one()
            return
        waiter = asyncio.get_running_loop().create_future()
        (self._urgent if urgent else self._others).append(waiter)
        await waiter

    def _count_one(self) -> None:
        if not self._num_let_through:
            asyncio.get_running_loop().call_soon(self._start_turn)
        self._num_let_through += 1

    def _start_turn(self) -> None:
        """Takes from the two queues alternately, so that neither can starve the other."""
        self._num_let_through = 0
        while self._num_let_through < _TASKS_IN_TURN and (self._urgent or self._others):
            is_urgents_turn = self._num_let_through % 2 == 0 or not self._others
            waiter = (self._urgent if self._urgent and is_urgents_turn else self._others).popleft()
            if not waiter.cancelled():
                waiter.set_result(None)
                self._count_one()

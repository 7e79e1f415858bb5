"""Parses a request's body where that cannot hold up other callers.

Parsing holds the GIL, for a time that grows with the number of JSON values. So a body with very
many goes to a short-lived process, which runs this module and frees its memory as it exits. A
`ProcessPoolExecutor` would keep two idle processes, and one killed body would fail those behind it.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from octavo_common import children
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.backlog import Backlog
from octavo_scheduler.frontend.http.body import strict
from octavo_scheduler.frontend.http.body.strict import S

T = TypeVar("T")

_THREAD_ABOVE_BYTES = 64 << 10
_PROCESS_ABOVE_VALUES = 150_000  # more than a prompt of 128k token ids
_MAX_WAITING_BODIES = 32

_one_at_a_time = ThreadPoolExecutor(1)
_backlog = Backlog(_MAX_WAITING_BODIES, "too many large bodies are waiting to be parsed")


async def parse(kind: type[S], translate: Callable[[S], T], data: bytes, team: str) -> T:
    """Parses a body of that kind, and returns its translation. Both must be picklable."""
    if len(data) <= _THREAD_ABOVE_BYTES:
        return _parse(kind, translate, data)
    if data.count(b",") <= _PROCESS_ABOVE_VALUES:  # commas within strings count too
        return await asyncio.to_thread(_parse, kind, translate, data)
    async with _backlog.turn(team):
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_one_at_a_time, _parse_in_child, kind, translate, data)


def _parse(kind: type[S], translate: Callable[[S], T], data: bytes) -> T:
    return translate(strict.parse(kind, data))


def _parse_in_child(kind: type[S], translate: Callable[[S], T], data: bytes) -> T:
    child = children.Child([__name__], kind, translate, data)
    try:
        with child.pipe.socket:
            result: T | RequestError = child.pipe.receive()
    except EOFError:  # as when it runs out of memory
        message = f"the process that parsed the body exited with status {child.wait()}"
        result = RequestError(Reason.MESSAGE_TOO_LARGE, message)
    child.end()
    if isinstance(result, RequestError):
        raise result
    return result


if __name__ == "__main__":
    pipe, arguments = children.connect()
    try:
        pipe.send(_parse(*arguments))
    except RequestError as error:
        pipe.send(error)

"""Runs many requests concurrently."""

import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

from tqdm.auto import tqdm

from octavo.client import Client
from octavo.errors import Error
from octavo.replies import Reply
from octavo_common.protos.generation_pb2 import GenerateRequest

CONCURRENCY = 256

_RECONNECT_SECONDS = 0.5


def is_outage(outcome: Reply | Error) -> bool:
    """Whether the server was away, so that the outcome says nothing of the request."""
    return isinstance(outcome, Error) and outcome.code in ("UNAVAILABLE", "CANCELLED")


def as_finished(
    client: Client,
    requests: Sequence[GenerateRequest | Error],
    *,
    concurrency: int = CONCURRENCY,
    progress: bool = True,
    outage_seconds: float = 0,
) -> Generator[tuple[int, Reply | Error], None, None]:
    """Yields each request's index, with its reply or its error, as soon as it has one.

    An `Error` in `requests` is yielded unchanged. A request is retried for as long as the server
    answers with `retry_after`, and for `outage_seconds` if the server is away. Close `client` to
    cancel the requests that are still running.
    """
    is_over = threading.Event()

    def run(request: GenerateRequest | Error) -> Reply | Error:
        deadline = None
        while not isinstance(request, Error):
            try:
                return client.send(request)
            except Error as error:
                delay = error.retry_after
                if is_outage(error):
                    deadline = deadline or time.monotonic() + outage_seconds
                    delay = _RECONNECT_SECONDS if time.monotonic() < deadline else None
                if delay is None or is_over.wait(delay):
                    return error
        return request

    pool = ThreadPoolExecutor(concurrency)
    with tqdm(total=len(requests), unit="prompt", disable=not progress) as bar:
        try:
            calls = {pool.submit(run, request): index for index, request in enumerate(requests)}
            for call in as_completed(calls):
                bar.update()
                yield calls.pop(call), call.result()
        finally:
            is_over.set()
            pool.shutdown(wait=False, cancel_futures=True)


def run_many(
    client: Client,
    requests: Sequence[GenerateRequest | Error],
    *,
    concurrency: int = CONCURRENCY,
    progress: bool = True,
) -> Generator[Reply | Error, None, None]:
    """The outcomes of `as_finished`, in the order of the requests."""
    early: dict[int, Reply | Error] = {}
    finishing = as_finished(client, requests, concurrency=concurrency, progress=progress)
    with closing(finishing):
        for index in range(len(requests)):
            while index not in early:
                early.update([next(finishing)])
            yield early.pop(index)

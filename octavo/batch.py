"""Runs many requests concurrently."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

from tqdm.auto import tqdm

from octavo.client import Client
from octavo.errors import Error
from octavo.outages import Outage, Watch
from octavo.replies import Reply
from octavo_common.protos.generation_pb2 import GenerateRequest

CONCURRENCY = 256


def as_finished(
    client: Client,
    watch: Watch,
    requests: Sequence[GenerateRequest | Error],
    *,
    concurrency: int = CONCURRENCY,
    progress: bool = True,
) -> Generator[tuple[int, Reply | Error], None, None]:
    """Yields each request's index, with its reply or its error, as soon as it has one.

    An `Error` in `requests` is yielded unchanged. `client` should retry without a limit, since
    `watch` raises `Outage`. Close `client` to cancel the requests that are still running.
    """

    def run(index: int) -> tuple[int, Reply | Error]:
        request = requests[index]
        try:
            return index, request if isinstance(request, Error) else client.send(request)
        except Error as error:
            return index, error

    finished: SimpleQueue[Future[tuple[int, Reply | Error]]] = SimpleQueue()
    pool = ThreadPoolExecutor(concurrency)
    with tqdm(total=len(requests), unit="prompt", disable=not progress) as bar:
        try:
            for index in range(len(requests)):
                pool.submit(run, index).add_done_callback(finished.put)
            for _ in requests:
                call = watch.wait(finished.get)
                bar.update()
                yield call.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def run_many(
    client: Client, watch: Watch, requests: Sequence[GenerateRequest], *, progress: bool = True
) -> list[Reply | Error]:
    """The outcomes of `as_finished`, in the requests' order. An `Outage` fails the rest."""
    outcomes: dict[int, Reply | Error] = {}
    try:
        with closing(as_finished(client, watch, requests, progress=progress)) as finishing:
            for index, outcome in finishing:
                outcomes[index] = outcome
    except Outage as outage:
        return [outcomes.get(index) or Outage(str(outage)) for index in range(len(requests))]
    return [outcomes[index] for index in range(len(requests))]

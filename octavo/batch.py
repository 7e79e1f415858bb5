"""Runs many requests concurrently, and returns their results in order."""

import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm.auto import tqdm

from octavo.client import Client
from octavo.errors import Error
from octavo.replies import Reply
from octavo_common.protos.generation_pb2 import GenerateRequest

CONCURRENCY = 256


def run_many(
    client: Client,
    requests: Sequence[GenerateRequest | Error],
    *,
    concurrency: int = CONCURRENCY,
    progress: bool = True,
) -> Generator[Reply | Error, None, None]:
    """Yields the reply or the error of each request, in order.

    An `Error` in `requests` is yielded unchanged. A request is retried for as long as the server
    answers with `retry_after`. Close `client` to cancel the requests that are still running.
    """

    def run(request: GenerateRequest | Error) -> Reply | Error:
        while not isinstance(request, Error):
            try:
                return client.send(request)
            except Error as error:
                if error.retry_after is None:
                    return error
                time.sleep(error.retry_after)
        return request

    pool = ThreadPoolExecutor(concurrency)
    with tqdm(total=len(requests), unit="prompt", disable=not progress) as bar:
        try:
            calls = [pool.submit(run, request) for request in requests]
            for call in calls:
                call.add_done_callback(lambda _: bar.update())
            for call in calls:
                yield call.result()
            pool.shutdown()  # waits for the callbacks, so that the bar reaches its total
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

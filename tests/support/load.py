"""Callers that keep a server busy while a test disturbs it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.servers import wait_until


class Load:
    """Each caller is a function that makes one call and checks it. It is run again and again."""

    def __init__(self, pool, callers):
        self.done = threading.Event()
        self.counts = [0] * len(callers)
        self.threads = [pool.submit(self._repeat, *each) for each in enumerate(callers)]

    def await_calls(self, count=1):
        """Waits until every caller has finished that many more calls. Raises if one has failed."""
        wanted = [each + count for each in self.counts]

        def has_got_there():
            for thread in self.threads:
                if thread.done():
                    thread.result()
            return all(now >= then for now, then in zip(self.counts, wanted, strict=True))

        wait_until(has_got_there, timeout=180)

    def _repeat(self, index, caller):
        while not self.done.is_set():
            caller()
            self.counts[index] += 1


@contextmanager
def under_load(callers):
    with ThreadPoolExecutor(len(callers)) as pool:
        load = Load(pool, callers)
        try:
            yield load
        finally:
            load.done.set()
    for thread in load.threads:
        thread.result()

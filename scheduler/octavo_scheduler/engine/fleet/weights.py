"""Which weights a worker must have, so that one fleet never serves two models under one name."""

import asyncio
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from octavo_common import weights
from octavo_scheduler.messages import ModelWeights

Argument = TypeVar("Argument")

_FILES_AT_ONCE = 8


class ExpectedWeights:
    """The weights of the model that the scheduler started with, if it can know them.

    If it cannot, the workers that are present decide, and only while they are present.
    """

    def __init__(self, known: ModelWeights) -> None:
        self.digest: asyncio.Future[str]  # empty if it cannot be known
        if known.files:  # they are hashed while the workers load them
            self.digest = asyncio.wrap_future(_in_background(_digest_of, known.files))
        else:
            self.digest = asyncio.get_running_loop().create_future()
            self.digest.set_result(known.digest)

    def objection(self, digest: str, present: Collection[str]) -> str | None:
        """Why a worker with this digest may not join workers with those, if it may not."""
        if digest and (expected := self.digest.result()) and digest != expected:
            return (
                "its weights differ from those that the scheduler's model had at its start: "
                "check --model-path, or restart the scheduler to serve new weights"
            )
        if any(other != digest for other in present):
            return "its weights differ from those of the other workers: check --model-path"
        return None


def _digest_of(files: list[Path]) -> str:
    """Empty unless all are whole."""
    try:
        while True:
            stamp = weights.stamp(files)
            digest = _hash_together(files) if weights.are_whole(files) else ""
            if weights.stamp(files) == stamp:
                return digest
    except OSError:
        return ""


def _hash_together(files: list[Path]) -> str:
    """One thread hashes more slowly than a GPU worker loads, so several files go at once."""
    hashes: list[str] = []
    for start in range(0, len(files), _FILES_AT_ONCE):
        some = [_in_background(weights.sha256, file) for file in files[start:][:_FILES_AT_ONCE]]
        hashes += [each.result() for each in some]
    return weights.digest(hashes)


def _in_background(function: Callable[[Argument], str], argument: Argument) -> Future[str]:
    """Runs it in a daemon thread. The process would wait for an executor's thread at its exit."""
    future: Future[str] = Future()

    def run() -> None:
        try:
            future.set_result(function(argument))
        except OSError as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future

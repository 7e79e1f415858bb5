"""Which weights a worker must have, so that one fleet never serves two models under one name."""

import asyncio
import threading
from collections.abc import Collection
from concurrent.futures import Future
from pathlib import Path

from octavo_common import weights
from octavo_common.hashed_files import HashedFiles
from octavo_common.protos.worker_pb2 import Model
from octavo_scheduler.messages import ModelWeights


class ExpectedWeights:
    """The weights of the model that the scheduler started with.

    If the scheduler cannot know their digest, a new worker must match the workers that are present.
    """

    def __init__(self, known: ModelWeights) -> None:
        self.digest: asyncio.Future[str]  # empty if it cannot be known
        if known.files:  # the files are hashed while the workers load them
            hashing: Future[str] = Future()
            self.digest = asyncio.wrap_future(hashing)
            threading.Thread(  # an executor's thread would delay the process's exit
                target=lambda: hashing.set_result(_digest_of(known.files)), daemon=True
            ).start()
        else:
            self.digest = asyncio.get_running_loop().create_future()
            self.digest.set_result(known.digest)

    def objection(self, digest: str, present: Collection[str]) -> str | None:
        """Why a worker with `digest` may not join workers that have the `present` digests."""
        if digest and (expected := self.digest.result()) and digest != expected:
            return (
                "its weights differ from those that the scheduler's model had at its start: "
                "check --model-path, or restart the scheduler to serve new weights"
            )
        if any(other != digest for other in present):
            return "its weights differ from those of the other workers: check --model-path"
        return None


def weights_id(digest: str, model: Model) -> str:
    """Identifies the files, their quantisation and any overrides of their config.

    Batch files store the id, so its definition must never change.
    """
    return weights.digest([digest, model.quantization, model.overrides_json])[:16]


def _digest_of(files: list[Path]) -> str:
    """The files' digest. Empty if any file is missing or incomplete."""
    try:
        while True:
            stamp = weights.stamp(files)
            digest = HashedFiles(files).digest() if weights.are_whole(files) else ""
            if weights.stamp(files) == stamp:
                return digest
    except OSError:
        return ""

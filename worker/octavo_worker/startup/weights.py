"""Loads the served model and any draft model onto one back end."""

import gc
import json
from contextlib import closing
from typing import NamedTuple

import structlog
import torch

from octavo_common import progress
from octavo_common.errors import FatalError
from octavo_common.protos import worker_pb2 as pb
from octavo_kernels.interface.backend import Backend
from octavo_worker import models
from octavo_worker.config import WorkerConfig
from octavo_worker.device import resources
from octavo_worker.device.shard import Shard
from octavo_worker.loading.checkpoint import Checkpoint
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Model
from octavo_worker.startup import backends

log = structlog.get_logger()

_LOAD_ATTEMPTS = 3
_READ_AHEAD_FRACTION = 0.5  # of the free host memory, which a GPU worker has no other use for yet
_MEMORY_FIX = "raise --tensor-parallel-size, or set --quantization or a narrower --dtype"


class Weights(NamedTuple):
    """What a rank keeps from one assignment to the next."""

    backend: Backend
    models: list[Model]  # the served model, and then any draft model
    checkpoint: Checkpoint  # the served model's
    digest: str  # of the checkpoint's files; empty except on rank 0

    def still_serve(self, old: pb.Assignment, new: pb.Assignment, shard: Shard) -> bool:
        """Whether to keep these weights. Only a new scheduler makes a worker read changed files."""
        if (new.model, new.draft_model) != (old.model, old.draft_model):
            return False
        return new.scheduler_id == old.scheduler_id or bool(
            shard.all_reduce_min(not self.checkpoint.has_successor(), self.backend.device)
        )


def load(
    assignment: pb.Assignment, config: WorkerConfig, device: torch.device, shard: Shard
) -> Weights:
    with resources.out_of_memory("the weights", _MEMORY_FIX):
        weights = _load_served(assignment.model, config, device, shard)
        if assignment.HasField("draft_model"):
            weights.models.append(_load_draft(assignment.draft_model, config, weights.backend))
        elif config.draft_model_path:
            log.warning("ignoring --draft-model-path, since the scheduler uses no --draft-model")
    resources.trim_heap()
    return weights


def _load_served(
    spec: pb.Model, config: WorkerConfig, device: torch.device, shard: Shard
) -> Weights:
    """Loads the files again if they change meanwhile, so that it never serves a mix of versions."""
    path = config.model_path
    source = str(path.absolute()) if path else spec.source
    for _ in range(_LOAD_ATTEMPTS):
        weights = None
        gc.collect()  # frees any earlier weights
        with closing(
            Checkpoint(source, spec.revision or None, json.loads(spec.config_json))
        ) as files:
            try:
                weights = _read(files, spec.quantization, config, device, shard)
            except FatalError as error:
                if not files.has_changed():
                    advice = f"; is --model-path a copy of {spec.source}?" if path else ""
                    raise FatalError(f"{error}{advice}") from error
        stamp = 0 if files.has_changed() else hash(files.stamp)
        if shard.all_equal(stamp, device) and stamp and weights:
            log.info("model loaded", model=source, quantization=spec.quantization or None)
            return weights
        log.warning("the weights changed as they were loaded", model=source)
    raise FatalError(f"the weight files of {source} keep changing")


def _read(
    files: Checkpoint, quantization: str, config: WorkerConfig, device: torch.device, shard: Shard
) -> Weights:
    backend = backends.create(config, device, files.dtype(device))
    if shard.rank == 0:
        # A CPU's memory is for the weights, so there the page cache serves the hash's second read.
        spare = 0 if device.type == "cpu" else resources.free_memory() / config.ranks_on_host
        files.hash_as_read(int(spare * _READ_AHEAD_FRACTION))
    with progress.bar("Loading the weights", files.progress):
        loader = LayerLoader(files, backend, shard, quantization, takes_adapters=True)
        model = models.build(loader)
        return Weights(backend, [model], files, files.digest() if shard.rank == 0 else "")


def _load_draft(spec: pb.Model, config: WorkerConfig, backend: Backend) -> Model:
    """Every rank holds the whole draft model, since its heads need not divide among the ranks.

    Its weights are not hashed: different ones would change the speed, but no answer.
    """
    path = config.draft_model_path
    source = str(path.absolute()) if path else spec.source
    quantization = spec.quantization
    if quantization == "auto":  # reading its weights is most of what a draft costs a CPU
        quantization = "int8" if backend.name == "cpu" else ""
    try:
        with (
            closing(
                Checkpoint(source, spec.revision or None, json.loads(spec.config_json))
            ) as files,
            progress.bar("Loading the draft model", files.progress),
        ):
            model = models.build(LayerLoader(files, backend, Shard(), quantization))
    except FatalError as error:
        advice = f"; is --draft-model-path a copy of {spec.source}?" if path else ""
        raise FatalError(f"the draft model: {error}{advice}") from error
    log.info("draft model loaded", model=source, quantization=quantization or None)
    return model

"""Gets from the scheduler's assignment to a runner."""

import hashlib
import json
from dataclasses import dataclass
from importlib.metadata import version

import structlog
import torch

from octavo_common.errors import FatalError, first_line
from octavo_common.protos.worker_pb2 import Assignment, Ready
from octavo_kernels import selection
from octavo_kernels.interface import Backend, BackendUnavailableError
from octavo_worker import capacity, models, resources
from octavo_worker.checkpoint import Checkpoint
from octavo_worker.config import WorkerConfig
from octavo_worker.runner import Runner

log = structlog.get_logger()


@dataclass(frozen=True)
class Loaded:
    assignment: Assignment
    runner: Runner
    ready: Ready


def load(config: WorkerConfig, assignment: Assignment) -> Loaded:
    spec = assignment.model
    model_config = json.loads(spec.config_json)
    family = models.family_of(model_config)
    source = str(config.model_path.absolute()) if config.model_path else spec.source
    checkpoint = Checkpoint(source, spec.revision or None)
    backend = _make_backend(config, checkpoint.dtype)
    model = family(model_config, checkpoint, backend, spec.max_len)

    block_bytes = backend.block_bytes(model.shape, assignment.block_size)
    num_blocks = capacity.count_blocks(config, assignment, backend.device, block_bytes)
    num_swap_blocks = capacity.count_swap_blocks(config, assignment, num_blocks, block_bytes)
    cache_mib = num_blocks * block_bytes >> 20
    try:
        runner = Runner(
            backend, model, spec.vocab_size, num_blocks, assignment.block_size, num_swap_blocks
        )
    except (OSError, OverflowError, RuntimeError) as error:
        raise FatalError(
            f"cannot allocate a KV cache of {cache_mib} MiB and {num_swap_blocks} swap blocks "
            f"({first_line(error)}): set a smaller --kv-cache-size or --swap-blocks"
        ) from error
    log.info("model loaded", model=source, num_blocks=num_blocks, kv_cache_mib=cache_mib)

    weights = checkpoint.digest()
    identity = [weights, spec.config_json, version("octavo"), backend.name, backend.numerics]
    fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    ready = Ready(
        backend=backend.name,
        num_blocks=num_blocks,
        num_swap_blocks=num_swap_blocks,
        weights_digest=weights,
        fingerprint=fingerprint,
        max_num_batched_tokens=capacity.token_budget(assignment, backend.device),
    )
    return Loaded(assignment, runner, ready)


def _make_backend(config: WorkerConfig, stored_dtype: torch.dtype) -> Backend:
    name: str = config.backend
    try:
        device = torch.device(config.device) if config.device else selection.default_device(name)
    except RuntimeError as error:
        raise FatalError(f"--device {config.device} is not such as cpu or cuda:0") from error
    if name == "auto":
        name = selection.best_for(device)
        if reason := selection.why_missing(name):
            log.warning(f"no {name} back end: using the slow reference back end", reason=reason)
            name = "reference"
    # Rounded down, because threads that spin past a quota get the whole container throttled.
    threads = config.threads or max(1, int(resources.usable_cores() / config.workers_on_host))
    try:
        backend = selection.create(
            name,
            device,
            threads=threads,
            stored_dtype=stored_dtype,
            dtype=_dtype(config.dtype),
            kv_dtype=_dtype(config.kv_cache_dtype),
            instruction_set=None if config.instruction_set == "auto" else config.instruction_set,
        )
    except BackendUnavailableError as error:
        raise FatalError(f"the {name} back end cannot run: {error}") from error
    log.info("back end chosen", backend=name, numerics=backend.numerics, threads=threads)
    return backend


def _dtype(name: str) -> torch.dtype | None:
    return None if name == "auto" else getattr(torch, name)

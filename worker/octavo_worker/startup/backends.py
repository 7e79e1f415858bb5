"""Creates the back end that a worker's options ask for."""

import structlog
import torch

from octavo_common.errors import FatalError
from octavo_kernels import selection
from octavo_kernels.interface.backend import Backend, BackendUnavailableError
from octavo_worker.config import WorkerConfig
from octavo_worker.device import resources

log = structlog.get_logger()


def create(config: WorkerConfig, device: torch.device, stored_dtype: torch.dtype) -> Backend:
    """`--backend auto` falls back to the reference back end if the best one is not installed."""
    name: str = config.backend
    if name == "auto":
        name = selection.best_for(device)
        if reason := selection.why_missing(name):
            log.warning(f"no {name} back end: using the slow reference back end", reason=reason)
            name = "reference"
    # Rounded down, because threads that spin past a quota get the whole container throttled.
    threads = config.threads or max(1, int(resources.usable_cores() / config.ranks_on_host))
    try:
        backend = selection.create(
            name,
            device,
            threads=threads,
            deterministic=config.deterministic,
            stored_dtype=stored_dtype,
            dtype=_dtype(config.dtype),
            kv_dtype=_dtype(config.kv_cache_dtype),
            compute_dtype=_dtype(config.compute_dtype),
            instruction_set=None if config.instruction_set == "auto" else config.instruction_set,
        )
    except BackendUnavailableError as error:
        raise FatalError(f"the {name} back end cannot run: {error}") from error
    log.info("back end chosen", backend=name, numerics=backend.numerics, threads=threads)
    if backend.warning:
        log.warning(backend.warning)
    return backend


def _dtype(name: str) -> torch.dtype | None:
    return None if name == "auto" else getattr(torch, name)

"""Chooses the devices of a worker's ranks."""

import fcntl
import os
from pathlib import Path

import torch

from octavo_common.errors import FatalError
from octavo_kernels import selection
from octavo_worker.config import WorkerConfig


def choose(config: WorkerConfig) -> list[torch.device]:
    """Returns one device for each tensor-parallel rank."""
    count = config.tensor_parallel_size
    try:
        first = torch.device(config.device or selection.default_device(config.backend))
    except RuntimeError as error:
        raise FatalError(f"--device {config.device} must look like cpu or cuda:0") from error
    if first.type not in ("cpu", "cuda"):
        raise FatalError(f"--device {config.device} is not supported: use cpu or cuda")
    if first.type == "cpu":
        return [first] * count
    num_gpus = torch.cuda.device_count()
    start = first.index or 0
    if start + count > num_gpus:
        raise FatalError(f"torch finds {num_gpus} GPUs, so no device cuda:{start + count - 1}")
    if config.gpu_claims and not (config.device and ":" in config.device):
        return [torch.device("cuda", i) for i in claim_gpus(config.gpu_claims, num_gpus, count)]
    return [torch.device("cuda", start + rank) for rank in range(count)]


def claim_gpus(folder: Path, num_gpus: int, count: int) -> list[int]:
    """Claims `count` free GPUs by locking a file for each, and returns their indices.

    Workers with identical options thus get different GPUs. The locks last until the process exits.
    """
    claimed = []
    for index in range(num_gpus):
        try:
            lock = os.open(folder / f"gpu{index}", os.O_CREAT | os.O_WRONLY, 0o600)
        except OSError as error:
            raise FatalError(f"cannot write to --gpu-claims {folder}: {error.strerror}") from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            continue
        claimed.append(index)
        if len(claimed) == count:
            return claimed
    raise FatalError(
        f"this worker needs {count} of {num_gpus} GPUs, and {len(claimed)} are unclaimed"
    )

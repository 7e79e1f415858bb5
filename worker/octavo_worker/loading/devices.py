"""Chooses the devices of a worker's ranks."""

import fcntl
import os
from pathlib import Path

import torch

from octavo_common.errors import FatalError
from octavo_kernels import selection
from octavo_worker.config import WorkerConfig


def choose(config: WorkerConfig) -> list[torch.device]:
    count = config.tensor_parallel_size
    try:
        first = torch.device(config.device or selection.default_device(config.backend))
    except RuntimeError as error:
        raise FatalError(f"--device {config.device} is not such as cpu or cuda:0") from error
    if first.type not in ("cpu", "cuda"):
        raise FatalError(f"--device {config.device} is not supported: use cpu or cuda")
    if first.type == "cpu":
        return [first] * count
    present, start = torch.cuda.device_count(), first.index or 0
    if start + count > present:
        raise FatalError(f"torch finds {present} GPUs, so no device cuda:{start + count - 1}")
    if config.gpu_claims and not (config.device and ":" in config.device):
        return [torch.device("cuda", i) for i in claim_gpus(config.gpu_claims, present, count)]
    return [torch.device("cuda", start + rank) for rank in range(count)]


def claim_gpus(folder: Path, present: int, count: int) -> list[int]:
    """Locks a file for each, so identical replicas spread out. The locks end with the process."""
    claimed = []
    for index in range(present):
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
        f"this worker needs {count} of {present} GPUs, and {len(claimed)} are unclaimed"
    )

"""Chooses the devices of a worker's ranks."""

import fcntl
import os
from pathlib import Path

import structlog
import torch

from octavo_common.errors import FatalError, first_line
from octavo_kernels import selection
from octavo_worker.config import WorkerConfig

log = structlog.get_logger()

NVIDIA_DEVICE = Path("/dev/nvidiactl")  # it exists wherever an NVIDIA GPU has been made available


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
        if not config.device and config.backend != "cpu" and NVIDIA_DEVICE.exists():
            log.warning("running on the CPU, since the GPU cannot be used", reason=_why_no_gpu())
        return [first] * count
    if not torch.cuda.is_available():
        raise FatalError(f"there is no device {config.device}: {_why_no_gpu()}")
    num_gpus = torch.cuda.device_count()
    start = first.index or 0
    if start + count > num_gpus:
        raise FatalError(f"torch finds {num_gpus} GPUs, so no device cuda:{start + count - 1}")
    if config.gpu_claims and not (config.device and ":" in config.device):
        return [torch.device("cuda", i) for i in claim_gpus(config.gpu_claims, num_gpus, count)]
    return [torch.device("cuda", start + rank) for rank in range(count)]


def _why_no_gpu() -> str:
    """CUDA's own reason, such as a driver that is too old for this build of torch."""
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        return first_line(error)
    return "torch finds no GPU"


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

"""Chooses and creates a back end. The cpu and triton ones are imported only when chosen."""

import importlib

import torch

from octavo_kernels.interface.backend import Backend, BackendUnavailableError
from octavo_kernels.reference.backend import ReferenceBackend

_MODULES = {"cpu": "octavo_kernels.cpu._native", "triton": "triton"}


def why_missing(name: str) -> str | None:
    """Why the named back end's code does not load, or None if it does."""
    try:
        if name in _MODULES:
            importlib.import_module(_MODULES[name])
    except ImportError as error:
        advice = "; reinstall Octavo where there are a C++17 compiler and Python's headers"
        return f"{error}{advice if name == 'cpu' else ''}"
    return None


def best_for(device: torch.device) -> str:
    """The name of the fastest back end for a device."""
    return "triton" if device.type == "cuda" else "cpu"


def default_device(name: str) -> torch.device:
    """The device that the named back end runs on if none is given."""
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def create(
    name: str,
    device: torch.device,
    *,
    threads: int,
    stored_dtype: torch.dtype,
    dtype: torch.dtype | None = None,
    kv_dtype: torch.dtype | None = None,
    compute_dtype: torch.dtype | None = None,
    instruction_set: str | None = None,
    deterministic: bool = False,
) -> Backend:
    """Creates the named back end, or raises BackendUnavailableError.

    Unset dtypes are chosen to suit the device and the checkpoint's `stored_dtype`. Only the cpu
    back end takes `compute_dtype` and `instruction_set`. The others compute in their weights' type.
    """
    if reason := why_missing(name):
        raise BackendUnavailableError(reason)
    if name == "cpu":
        from octavo_kernels.cpu import numerics
        from octavo_kernels.cpu.backend import CpuBackend

        if device.type != "cpu":
            raise BackendUnavailableError(f"it does not run on {device}")
        torch.set_num_threads(1)  # torch's threads would fight ours for the cores
        chosen = numerics.choose(
            stored_dtype,
            instruction_set=instruction_set,
            compute_dtype=compute_dtype,
            dtype=dtype,
            kv_dtype=kv_dtype,
        )
        return CpuBackend(threads, chosen)

    torch.set_num_threads(threads)
    dtype = dtype or (stored_dtype if device.type == "cuda" else torch.float32)
    kv_dtype = kv_dtype or (torch.bfloat16 if dtype == torch.bfloat16 else torch.float16)
    if name == "triton":
        from octavo_kernels.triton.backend import TritonBackend

        return TritonBackend(device, dtype, kv_dtype, deterministic)
    if deterministic:
        raise BackendUnavailableError("it cannot be --deterministic")
    return ReferenceBackend(device, dtype, kv_dtype)

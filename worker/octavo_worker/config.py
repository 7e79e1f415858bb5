"""A worker's options."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from octavo_common.errors import FatalError
from octavo_common.options import option, parse_size

DType = Literal["auto", "float32", "float16", "bfloat16"]


@dataclass(frozen=True)
class WorkerConfig:
    backend: Literal["auto", "triton", "cpu", "reference"] = option(
        "auto", "The kernels: auto takes triton on a GPU and cpu elsewhere."
    )
    device: str | None = option(None, "Such as cpu or cuda:1. Unset: a GPU if there is one.")
    dtype: DType = option("auto", "Of the weights: auto keeps the checkpoint's.")
    threads: int | None = option(
        None,
        "For each rank. Unset: its share of the cores that affinity and quota allow.",
        min=1,
        max=1024,
    )
    instruction_set: Literal["auto", "avx512", "avx2", "portable"] = option(
        "auto", "For the cpu back end: auto takes the widest that the processor has."
    )
    model_path: Path | None = option(None, "A folder here that holds the scheduler's model.")
    kv_cache_size: int | None = option(
        None, "Such as 2GiB. Unset: from the free memory.", parser=parse_size, metavar="SIZE"
    )
    num_blocks: int | None = option(None, "The KV cache's size in blocks.", min=1, max=2**31 - 1)
    gpu_memory_utilization: float = option(
        0.9, "The share of a GPU's memory to fill, if no size is given.", min=0.01, max=1.0
    )
    kv_cache_dtype: DType = option("auto", "auto is float16, or bfloat16 on a GPU that runs in it.")
    swap_blocks: int | None = option(
        None,
        "The host pool for --preemption-mode swap. Unset: as the KV cache, memory allowing.",
        min=0,
        max=2**31 - 1,
    )
    tensor_parallel_size: int = option(
        1, "How many processes, or GPUs, share the model.", min=1, max=64
    )
    deterministic: bool = option(False, "Batch-invariant kernels on a GPU, which are slower.")
    enforce_eager: bool = option(False, "No CUDA graphs: a quicker start, and slower steps.")
    gpu_claims: Path | None = option(
        None, "A folder that a host's workers share, to take different GPUs."
    )
    ready_file: Path | None = option(
        None, "A file that exists while the worker serves, for probes."
    )
    workers_on_host: int = option(
        1, "How many workers share this host's cores and free memory.", min=1
    )

    @property
    def ranks_on_host(self) -> int:
        return self.workers_on_host * self.tensor_parallel_size

    def __post_init__(self) -> None:
        if self.kv_cache_size is not None and self.num_blocks is not None:
            raise FatalError("give --kv-cache-size or --num-blocks, not both")

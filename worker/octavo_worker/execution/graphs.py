"""CUDA graphs for decode steps, one for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from torch import Tensor

from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import Backend, Batch
from octavo_worker.execution.batching import batch_arrays, batch_of
from octavo_worker.execution.staging import Staging

_LARGEST_BUCKET = 512


def bucket_sizes(max_num_seqs: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, _LARGEST_BUCKET + 1, 8)]
    return sizes[: bisect_left(sizes, max_num_seqs) + 1]


class DecodeGraphs:
    def __init__(
        self,
        backend: Backend,
        forward: Callable[[Tensor, Batch], Tensor],
        staging: Staging,
        block_size: int,
        sizes: list[int],
    ) -> None:
        self._sizes = sizes
        self.replay: dict[int, Callable[[], Tensor]] = {}
        for size in reversed(sizes):  # largest first, so that the others fit in its memory
            inputs = staging.upload(batch_arrays(Step(), block_size, padding=size))
            run = partial(forward, inputs["token_ids"], batch_of(inputs, max_query_len=1))
            self.replay[size] = backend.capture(run)

    def bucket_for(self, step: Step) -> int | None:
        """The size to pad the step to, if it is all decodes and a graph is large enough."""
        is_decode = len(step.token_ids) == len(step.query_lens) > 0
        index = bisect_left(self._sizes, len(step.query_lens) // 4)
        return self._sizes[index] if is_decode and index < len(self._sizes) else None

"""CUDA graphs for decode steps, one for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import Backend, Batch
from octavo_worker.execution.batching import BatchArrays, batch_arrays, batch_of
from octavo_worker.execution.staging import Arrays, Tensors

_LARGEST_BUCKET = 512


def bucket_sizes(max_num_seqs: int) -> list[int]:
    """The batch sizes to capture, up to the first that holds `max_num_seqs`."""
    sizes = [1, 2, 4, *range(8, _LARGEST_BUCKET + 1, 8)]
    return sizes[: bisect_left(sizes, max_num_seqs) + 1]


class DecodeGraphs:
    """A captured forward pass for each bucket. A graph reads its inputs at fixed addresses."""

    def __init__(
        self,
        backend: Backend,
        forward: Callable[[Tensor, Batch], Tensor],
        upload: Callable[[Arrays], Tensors],
        block_size: int,
        sizes: list[int],
    ) -> None:
        self._sizes = sizes
        self.replay: dict[int, Callable[[], Tensor]] = {}
        self._addresses: dict[int, list[int]] = {}
        for size in reversed(sizes):  # largest first, so that the others fit in its memory
            padding = batch_arrays(Step(), wire.ints(b""), block_size, padding=size)
            staged = upload(padding._asdict())
            run = partial(forward, staged["token_ids"], batch_of(staged, max_query_len=1))
            self.replay[size] = backend.capture(run)
            self._addresses[size] = _addresses(staged)

    def bucket_for(self, step: Step) -> int | None:
        """The size to pad the step to, if it is all decodes and a graph is large enough."""
        is_decode = len(step.token_ids) == len(step.query_lens) > 0
        index = bisect_left(self._sizes, len(wire.ints(step.query_lens)))
        return self._sizes[index] if is_decode and index < len(self._sizes) else None

    def reads(self, bucket: int, staged: Tensors) -> bool:
        """Whether the inputs lie where the graph reads. They do, unless they overflow staging."""
        return _addresses(staged) == self._addresses[bucket]


def _addresses(staged: Tensors) -> list[int]:
    return [staged[name].data_ptr() for name in BatchArrays._fields]

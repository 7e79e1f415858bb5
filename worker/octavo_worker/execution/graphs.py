"""CUDA graphs for decode steps, one for each bucket of batch sizes."""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface import Backend, Batch
from octavo_worker.execution.batching import BatchArrays, batch_arrays, batch_of
from octavo_worker.execution.block_tables import ChunkTables
from octavo_worker.execution.staging import Arrays, Tensors

_LARGEST_BUCKET = 512


def bucket_sizes(max_num_seqs: int) -> list[int]:
    """The batch sizes to capture, up to the first that holds `max_num_seqs`."""
    sizes = [1, 2, 4, *range(8, _LARGEST_BUCKET + 1, 8)]
    return sizes[: bisect_left(sizes, max_num_seqs) + 1]


class DecodeGraphs:
    """A captured forward pass for each bucket. A graph reads its inputs at fixed addresses.

    Steps with adapters have graphs of their own, so that the others launch no kernel for them.
    """

    def __init__(
        self,
        backend: Backend,
        forward: Callable[[Tensor, Batch], Tensor],
        upload: Callable[[Arrays], Tensors],
        num_groups: int,
        sizes: list[int],
    ) -> None:
        self._backend = backend
        self._forward = forward
        self._upload = upload
        self._num_groups = num_groups
        self._sizes = sizes
        # Both by bucket, and by whether any row has an adapter.
        self.replay: dict[tuple[int, bool], Callable[[], Tensor]] = {}
        self._addresses: dict[tuple[int, bool], list[int]] = {}
        self.capture(with_adapters=False)

    def capture(self, *, with_adapters: bool) -> None:
        """Captures those graphs, unless it has them."""
        no_tables = ChunkTables(array("i"), array("i"), [], [])
        for size in reversed(self._sizes):  # largest first, so that the others fit in its memory
            if (key := (size, with_adapters)) in self.replay:
                continue
            arrays = batch_arrays(Step(), no_tables, 1, num_groups=self._num_groups, padding=size)
            if with_adapters:
                arrays = arrays._replace(adapter_slots=arrays.positions)  # which are all 0
            staged = self._upload(arrays._asdict())
            run = partial(self._forward, staged["token_ids"], batch_of(staged, max_query_len=1))
            self.replay[key] = self._backend.capture(run)
            self._addresses[key] = _addresses(staged)

    def bucket_for(self, step: Step) -> int | None:
        """The size to pad the step to, if it is all decodes and a graph is large enough."""
        is_decode = len(step.token_ids) == len(step.query_lens) > 0
        index = bisect_left(self._sizes, len(wire.ints(step.query_lens)))
        return self._sizes[index] if is_decode and index < len(self._sizes) else None

    def find(self, bucket: int, staged: Tensors) -> Callable[[], Tensor] | None:
        """The graph that reads these inputs. There is none if they have overflowed staging."""
        key = bucket, len(staged["adapter_slots"]) > 0
        return self.replay[key] if _addresses(staged) == self._addresses.get(key) else None


def _addresses(staged: Tensors) -> list[int]:
    return [staged[name].data_ptr() for name in BatchArrays._fields]

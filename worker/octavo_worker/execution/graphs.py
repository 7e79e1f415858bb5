"""CUDA graphs: the forward pass by its number of tokens, and sampling by its number of samples.

A step is padded up to a bucket of each. The two have separate graphs because a prompt has many
tokens and one sample, and the head is too large to run on every token.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import progress
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import NO_SLOT, Batch, KVCache
from octavo_kernels.interface.sampling import sample_field
from octavo_worker.device.staging import Staging, Tensors
from octavo_worker.execution.batching import GRAPH_INPUTS, batch_of
from octavo_worker.execution.states import State, state_records
from octavo_worker.heads import sampler
from octavo_worker.heads.sampler import TokenChooser
from octavo_worker.models.base import Model

# A larger step keeps the GPU busy for longer than its launches take, so padding could only lose.
_LARGEST_BUCKET = 2048
_CAPTURING = "Capturing graphs"


def bucket_sizes(most: int) -> list[int]:
    """The sizes to capture, up to the first that holds `most`. Past 64, each adds at most 1/8."""
    sizes = [1, 2, 4, 8]
    while sizes[-1] < _LARGEST_BUCKET:
        sizes.append(sizes[-1] + max(8, 1 << sizes[-1].bit_length() >> 4))
    return sizes[: bisect_left(sizes, most) + 1]


class Graphs:
    """Captures of one function, found by the addresses and sizes of the inputs that they read.

    Only the last input's size may vary, since that moves no other input in the staging buffer.
    """

    def __init__(
        self,
        backend: Backend,
        run: Callable[[Tensors], Tensors],
        staging: Staging,
        inputs: Sequence[str],
        sizes: list[int],
    ) -> None:
        self._backend = backend
        self.run_eagerly = run
        self.staging = staging
        self._inputs = inputs
        self.sizes = sizes
        self._replays: dict[tuple[int, ...], Callable[[], Tensors]] = {}
        self.replayed = Counter[int]()  # by bucket

    def bucket_for(self, count: int) -> int | None:
        """The size to pad to, if a graph is large enough."""
        index = bisect_left(self.sizes, count)
        return self.sizes[index] if count and index < len(self.sizes) else None

    def run(self, staged: Tensors, bucket: int) -> Tensors:
        """Replays the graph for these inputs. If they overflowed their staging, it runs eagerly.

        Graphs share their memory, so a result may last only until any graph's next replay.
        """
        if not (replay := self._replays.get(self._key(staged))):
            return self.run_eagerly(staged)
        self.replayed[bucket] += 1
        return replay()

    def replay(self, staged: Tensors) -> Tensors:
        """As `run`, for inputs that must have a graph. It does not add to `replayed`."""
        return self._replays[self._key(staged)]()

    def _capture(self, staged: Tensors) -> None:
        if (key := self._key(staged)) not in self._replays:
            self._replays[key] = self._backend.capture(partial(self.run_eagerly, staged))

    def _key(self, staged: Tensors) -> tuple[int, ...]:
        tensors = [staged[name] for name in self._inputs if name in staged]
        return *(each.data_ptr() for each in tensors), *(each.shape[0] for each in tensors[:-1])


class ForwardGraphs(Graphs):
    """The forward pass of any mix of prompts, decodes and drafts. It writes to `hidden`.

    Steps with adapters have graphs of their own, so that the others launch no kernel for them.
    """

    def __init__(
        self,
        backend: Backend,
        forward: Callable[[Tensor, Batch], Tensor],
        cache: KVCache,
        staging: Staging,
        sizes: list[int],
    ) -> None:
        self._cache = cache
        staged = staging.upload(self.stand_in(1, 1, with_adapters=False))
        row = forward(staged["token_ids"], batch_of(staged))
        self.hidden = row.new_zeros((sizes[-1], row.shape[1]))
        super().__init__(
            backend, partial(_forward_into, self.hidden, forward), staging, GRAPH_INPUTS, sizes
        )
        self.capture_all(with_adapters=False)

    def capture_all(self, *, with_adapters: bool) -> None:
        """Captures any graphs that are missing, for steps with adapters or for those without."""
        # Largest first, so that the others fit in its memory.
        for size in progress.over(self.sizes[::-1], _CAPTURING):
            for query_len in (size, 1):  # a prompt's plan may be longer than that of decodes
                arrays = self.stand_in(size, query_len, with_adapters=with_adapters)
                self._capture(self.staging.upload(arrays))

    def stand_in(
        self, size: int, query_len: int, *, with_adapters: bool
    ) -> dict[str, NDArray[Any]]:
        """A step that reads block 0 and writes nowhere, since the cache may be in use."""
        num_groups = len(self._cache.shape.kv_groups)
        zeros = np.zeros(size, np.int32)
        query_starts = np.arange(0, size + 1, query_len, dtype=np.int32)
        table_starts = np.zeros(num_groups * size // query_len, np.int32)
        states = None
        if self._cache.state_blocks:
            records = state_records([(State(), 0, query_len)] * (size // query_len), array("i"))
            states = np.asarray(self._cache.plan_states(*records, size))
        arrays = dict.fromkeys(("token_ids", *Batch._fields), zeros) | {
            "states": states,
            "adapter_slots": zeros if with_adapters else None,
            "slot_mapping": np.full(num_groups * size, NO_SLOT, np.int64),
            "plan": self._cache.plan(zeros, query_starts, table_starts),
            "query_starts": query_starts,
            "table_starts": table_starts,
        }
        return {name: values for name, values in arrays.items() if values is not None}


class SamplingGraphs(Graphs):
    """The head and the sampler, on rows of `hidden`.

    Each size has a graph that only masks and samples, and one that adds edits and logprobs.
    """

    def __init__(
        self,
        chooser: TokenChooser,
        model: Model,
        hidden: Tensor,
        staging: Staging,
        sizes: list[int],
    ) -> None:
        def run(staged: Tensors) -> Tensors:
            logits = model.logits(hidden, sample_field(staged["samples"], "row"))
            return chooser(logits, staged, sampler.GRAPH_TOP_LOGPROBS)

        super().__init__(chooser.backend, run, staging, sampler.GRAPH_INPUTS, sizes)
        self._editor = chooser.editor
        for size in progress.over(sizes[::-1], _CAPTURING):
            for arrays in ({"top_logprobs": np.zeros(0, np.int32)}, {}):
                self._capture(staging.upload(sampler.padded(arrays, size, chooser.vocab_size)))

    def _key(self, staged: Tensors) -> tuple[int, ...]:
        held = self._editor.addresses() if "edited_samples" in staged else ()
        return *super()._key(staged), *held


def _forward_into(
    hidden: Tensor, forward: Callable[[Tensor, Batch], Tensor], staged: Tensors
) -> Tensors:
    """Every graph writes to one buffer, so that the sampling graphs have one input."""
    result = forward(staged["token_ids"], batch_of(staged))
    hidden[: len(result)] = result
    return {"hidden": hidden}

"""Steps of a chosen shape, for timing a worker without a scheduler."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from octavo_common import wire
from octavo_common.integers import cdiv
from octavo_common.protos.worker_pb2 import NewBlockTable, Step
from octavo_kernels.interface.cache import Batch, KVCache
from octavo_kernels.interface.recurrence import DeltaLayer, Parts, StateShape
from octavo_worker.device.staging import Staging
from octavo_worker.execution.batching import batch_arrays, batch_of
from octavo_worker.execution.block_tables import BlockTables


def staged_batch(cache: KVCache, step: Step) -> Batch:
    """A step whose sequences are all new, as the attention kernels take it."""
    arrays = batch_arrays(cache, array("i"), BlockTables(cache.block_size, 1).update(step))
    return batch_of(Staging(cache.blocks.device, 0).upload(arrays))


def with_states(step: Step, state_blocks: int, first_block: int) -> Step:
    """Gives each of the step's sequences a recurrent state, in blocks from `first_block` on."""
    columns = map(wire.ints, (step.sequence_ids, step.query_lens, step.context_lens))
    for index, (sequence_id, count, end) in enumerate(zip(*columns, strict=True)):
        blocks = first_block + index * state_blocks + np.arange(state_blocks, dtype=np.int32)
        step.state_changes.add(
            sequence_id=sequence_id, blocks=blocks.tobytes(), position=end - count, commit=end
        )
    return step


def random_delta_layer(shape: StateShape, device: torch.device) -> tuple[DeltaLayer, int]:
    """The first recurrent layer of a model, and the width of its inputs."""
    sizes, heads = shape.part_sizes, shape.num_key_heads
    parts = Parts._make((heads * sum(sizes[:index]), size) for index, size in enumerate(sizes))
    shapes = (heads, shape.num_taps, sum(sizes[:3])), *[shape.num_value_heads] * 2, shape.value_size
    weights = (torch.rand(each, device=device) for each in shapes)
    return DeltaLayer(0, parts, *weights, 1e-6), heads * sum(sizes)


class Steps:
    """Makes steps for `count` sequences of `context` tokens, each with blocks of its own."""

    def __init__(
        self, count: int, context: int, block_size: int, shuffled: bool = True, first_block: int = 0
    ) -> None:
        self._context = context
        self._block_size = block_size
        self.num_blocks = count * cdiv(context, block_size)
        blocks = first_block + np.arange(self.num_blocks, dtype=np.int32)
        if shuffled:
            np.random.default_rng(0).shuffle(blocks)
        self._tables = blocks.reshape(count, -1)

    def decode(self, count: int, temperature: float = 0, top_p: float = 1) -> Step:
        return self.chunks(count, 1, temperature, top_p)

    def prefill(self, count: int) -> Step:
        return self.chunks(count, self._context)

    def chunks(self, count: int, length: int, temperature: float = 0, top_p: float = 1) -> Step:
        """Computes each sequence's last `length` tokens, and samples. It can be run repeatedly."""
        first = (self._context - length) // self._block_size
        sample = wire.Sample(temperature=temperature, top_p=top_p, draw=0.5)
        samples = [sample._replace(row=(i + 1) * length - 1, sequence_id=i) for i in range(count)]
        return Step(
            token_ids=(np.arange(count * length, dtype=np.int32) % 50).tobytes(),
            query_lens=np.full(count, length, np.int32).tobytes(),
            context_lens=np.full(count, self._context, np.int32).tobytes(),
            sequence_ids=np.arange(count, dtype=np.int32).tobytes(),
            new_tables=[
                NewBlockTable(sequence_id=index, blocks=table[:first].tobytes())
                for index, table in enumerate(self._tables[:count])
            ],
            written_blocks=self._tables[:count, first:].tobytes(),
            samples=wire.pack_samples(samples),
        )

    def batch(self, cache: KVCache, length: int = 1) -> Batch:
        """The last `length` tokens of all the sequences, as the attention kernels take them."""
        return staged_batch(cache, self.chunks(len(self._tables), length))


def joined(steps: Sequence[Step]) -> Step:
    """One step that has the chunks of all the steps."""
    whole = Step()
    for step in steps:
        first_id = len(whole.new_tables)
        samples = np.frombuffer(step.samples, wire.SAMPLE).copy()
        samples["row"] += len(wire.ints(whole.token_ids))
        samples["sequence_id"] += first_id
        whole.samples += samples.tobytes()
        whole.sequence_ids += (wire.ints(step.sequence_ids) + first_id).tobytes()
        for table in step.new_tables:
            whole.new_tables.add(sequence_id=table.sequence_id + first_id, blocks=table.blocks)
        for name in ("token_ids", "query_lens", "context_lens", "written_blocks"):
            setattr(whole, name, getattr(whole, name) + getattr(step, name))
    return whole

"""Steps of a chosen shape, for timing a worker without a scheduler."""

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step


class Steps:
    """For `count` sequences of `context` tokens, each with blocks of its own."""

    def __init__(self, count: int, context: int, block_size: int, shuffled: bool = True) -> None:
        self._context, self.num_blocks = context, count * -(-context // block_size)
        blocks = np.arange(self.num_blocks, dtype=np.int32)
        if shuffled:
            np.random.default_rng(0).shuffle(blocks)
        self._tables = blocks.reshape(count, -1)

    def decode(self, count: int, temperature: float = 0, top_p: float = 1) -> Step:
        return self.chunks(count, 1, temperature, top_p)

    def prefill(self, count: int) -> Step:
        return self.chunks(count, self._context)

    def chunks(self, count: int, length: int, temperature: float = 0, top_p: float = 1) -> Step:
        """Each sequence's last `length` tokens, and then a choice."""
        ends = range(length - 1, count * length, length)
        samples = [
            wire.Sample(end, temperature, 0, top_p, 0, 0.5, wire.NO_LOGPROBS) for end in ends
        ]
        return Step(
            token_ids=(np.arange(count * length, dtype=np.int32) % 50).tobytes(),
            query_lens=np.full(count, length, np.int32).tobytes(),
            context_lens=np.full(count, self._context, np.int32).tobytes(),
            block_tables=self._tables[:count].tobytes(),
            samples=np.array(samples, wire.SAMPLE).tobytes(),
        )

"""Runs steps. All that it keeps between them is the KV cache and the last tokens sampled."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Assignment, Step, StepResult
from octavo_kernels.interface import Backend
from octavo_worker.batching import make_batch, upload
from octavo_worker.block_moves import BlockMover
from octavo_worker.models.base import Model
from octavo_worker.sampler import Sampler
from octavo_worker.shard import Shard

_SCORED_ROWS = 64  # at a time: the logits of a whole prompt would take gigabytes


class Runner:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        shard: Shard,
        assignment: Assignment,
        num_blocks: int,
        num_swap_blocks: int,
    ) -> None:
        self._device, self._model, self._shard = backend.device, model, shard
        self._block_size = assignment.block_size
        self.cache = backend.kv_cache(model.shape, num_blocks, self._block_size)
        self._mover = BlockMover(self.cache, num_swap_blocks)
        self._forward = backend.compile(model.forward, self.cache)
        self._sampler = Sampler(backend, assignment.model.vocab_size)
        self._last_tokens: NDArray[np.int32] = np.zeros(0, np.int32)

    @torch.no_grad()
    def run(self, step: Step) -> StepResult:
        self._mover.run(step)
        result = StepResult(id=step.id)
        if not step.token_ids:
            return result
        batch = make_batch(
            wire.ints(step.query_lens),
            wire.ints(step.context_lens),
            wire.ints(step.block_tables),
            self._block_size,
            self._device,
        )
        token_ids = upload(self._read_tokens(step.token_ids), self._device)
        hidden = self._forward(token_ids, batch)

        logprobs = []
        scores, samples = (
            np.frombuffer(step.scores, wire.SCORE),
            np.frombuffer(step.samples, wire.SAMPLE),
        )
        for start in range(0, len(scores), _SCORED_ROWS):
            rows = scores[start : start + _SCORED_ROWS]
            logits, tokens = self._logits(hidden, rows), upload(rows["token"], self._device)
            logprobs.append(self._sampler.logprobs(logits, tokens, rows["top_logprobs"]))
        if len(samples):
            logits = self._logits(hidden, samples)
            tokens = self._sampler.choose(logits, samples, step.edits, self._read_tokens)
            tokens = self._shard.gather(tokens)[0]  # ranks must not part ways over a rounding
            logprobs.append(self._sampler.logprobs(logits, tokens, samples["top_logprobs"]))
            self._last_tokens = tokens.cpu().numpy()
            result.token_ids = self._last_tokens.tobytes()
        result.logprob_ids = b"".join(ids for ids, _ in logprobs)
        result.logprobs = b"".join(values for _, values in logprobs)
        return result

    def _logits(self, hidden: Tensor, rows: NDArray[np.void]) -> Tensor:
        return self._model.head(hidden[upload(rows["token_index"], self._device)]).float()

    def _read_tokens(self, data: bytes) -> NDArray[np.int32]:
        """Token ids, with each pending one replaced by what the previous step sampled."""
        tokens = wire.ints(data).copy()
        pending = tokens < 0
        # A row that got NO_TOKEN has failed, and its result will be dropped: any token will do.
        tokens[pending] = self._last_tokens[wire.sample_behind(tokens[pending])].clip(min=0)
        return tokens

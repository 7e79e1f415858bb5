"""Runs steps. All that it keeps between them is the KV cache and the last tokens sampled."""

import numpy as np
import torch
from numpy.typing import NDArray

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step, StepResult
from octavo_kernels.interface import Backend
from octavo_worker.batching import make_batch, upload
from octavo_worker.models.base import Model
from octavo_worker.sampler import Sampler


class Runner:
    def __init__(
        self, backend: Backend, model: Model, vocab_size: int, num_blocks: int, block_size: int
    ) -> None:
        self._device, self._model, self._block_size = backend.device, model, block_size
        self.cache = backend.kv_cache(model.shape, num_blocks, block_size)
        self._forward = backend.compile(model.forward, self.cache)
        self._sampler = Sampler(backend, vocab_size, self._read_tokens)
        self._last_tokens: NDArray[np.int32] = np.zeros(0, np.int32)

    @torch.no_grad()
    def run(self, step: Step) -> StepResult:
        batch = make_batch(
            wire.ints(step.query_lens),
            wire.ints(step.context_lens),
            wire.ints(step.block_tables),
            self._block_size,
            self._device,
        )
        token_ids = upload(self._read_tokens(step.token_ids), self._device)
        hidden = self._forward(token_ids, batch)

        result = StepResult(id=step.id)
        samples = np.frombuffer(step.samples, wire.SAMPLE)
        if len(samples):
            logits = self._model.head(hidden[upload(samples["token_index"], self._device)]).float()
            tokens = self._sampler.choose(logits, samples, step.edits)
            result.logprob_ids, result.logprobs = self._sampler.logprobs(logits, samples, tokens)
            self._last_tokens = tokens.cpu().numpy()
            result.token_ids = self._last_tokens.tobytes()
        return result

    def _read_tokens(self, data: bytes) -> NDArray[np.int32]:
        """Token ids, with each pending one replaced by what the previous step sampled."""
        tokens = wire.ints(data).copy()
        pending = tokens < 0
        # A row that got NO_TOKEN has failed, and its result will be dropped: any token will do.
        tokens[pending] = self._last_tokens[wire.sample_behind(tokens[pending])].clip(min=0)
        return tokens

"""Runs steps. All that it keeps between them is the KV cache and the last tokens sampled."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Assignment, Step, StepResult
from octavo_kernels.interface import Backend
from octavo_worker.execution.batching import batch_arrays, batch_of
from octavo_worker.execution.block_moves import BlockMover, move_arrays
from octavo_worker.execution.graphs import DecodeGraphs, bucket_sizes
from octavo_worker.execution.shard import Shard
from octavo_worker.execution.staging import Download, Staging, Tensors
from octavo_worker.models.base import Model
from octavo_worker.sampling.sampler import Sampler

_STAGING_BYTES = 32 << 20  # a larger step gets a buffer of its own, and no graph


@dataclass(frozen=True)
class StartedStep:
    _sampler: Sampler
    _download: Download

    def is_done(self) -> bool:
        return self._download.is_done()

    def result(self) -> StepResult:
        return self._sampler.result(self._download.arrays())


class Runner:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        shard: Shard,
        assignment: Assignment,
        *,
        num_blocks: int,
        num_swap_blocks: int = 0,
        use_graphs: bool = True,
    ) -> None:
        self._backend, self.model, self._shard = backend, model, shard
        self._block_size, self._vocab_size = assignment.block_size, assignment.model.vocab_size
        self.cache = backend.kv_cache(model.shape, num_blocks, self._block_size)
        self._mover = BlockMover(self.cache, num_swap_blocks)
        self._forward = backend.compile(model.forward, self.cache)
        self._staging = Staging(backend.device, _STAGING_BYTES)
        sizes = (
            bucket_sizes(assignment.max_num_seqs) if use_graphs and backend.captures_graphs else []
        )
        self.graphs = DecodeGraphs(backend, self._forward, self._staging, self._block_size, sizes)
        self._last_tokens = torch.zeros(1, dtype=torch.int32, device=backend.device)

    def start(self, step: Step) -> StartedStep:
        """Queues the step's work on the device, and waits for none of it."""
        query_lens, bucket = wire.ints(step.query_lens), self.graphs.bucket_for(step)
        sampler = Sampler(self._backend, self._vocab_size, step)
        padding = bucket - len(query_lens) if bucket else 0
        arrays = {
            **batch_arrays(step, self._block_size, padding),
            **move_arrays(step),
            **sampler.arrays,
        }
        staged = self._staging.upload(arrays)

        self._mover.run(step, staged)
        outputs = []
        if len(query_lens):
            token_ids = staged["token_ids"].copy_(self._resolve(staged["token_ids"]))
            if bucket and self._staging.holds(arrays):
                hidden = self.graphs.replay[bucket]()
            else:
                hidden = self._forward(token_ids, batch_of(staged, int(query_lens.max())))
            outputs = self._sample(sampler, hidden, staged)
        return StartedStep(sampler, Download(outputs, self._backend.device))

    def _sample(self, sampler: Sampler, hidden: Tensor, staged: Tensors) -> list[Tensor]:
        def logits_of(rows: Tensor) -> Tensor:
            return self.model.head(hidden[rows]).float()

        outputs = list(sampler.score(logits_of, staged))
        if sampler.has_samples:
            logits = logits_of(staged["sampled_rows"])
            tokens = sampler.choose(logits, staged, self._resolve)
            tokens = self._shard.gather(tokens)[0]  # ranks must not part ways over a rounding
            outputs += [*sampler.logprobs(logits, tokens, staged), tokens]
            # A row that got NO_TOKEN has failed, and its next result is dropped: any token will do.
            self._last_tokens = tokens.clamp(min=0)
        return outputs

    def _resolve(self, tokens: Tensor) -> Tensor:
        """Replaces each pending token with what the previous step sampled, on the device."""
        samples = (wire.pending_token(0) - tokens).clamp(min=0)
        return torch.where(tokens < 0, self._last_tokens[samples], tokens)

"""Runs steps on one device."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Assignment, Step, StepResult
from octavo_kernels.interface import Backend
from octavo_worker.execution.batching import batch_arrays, batch_of
from octavo_worker.execution.block_moves import BlockMover, move_arrays
from octavo_worker.execution.block_tables import BlockTables
from octavo_worker.execution.graphs import DecodeGraphs, bucket_sizes
from octavo_worker.execution.shard import Shard
from octavo_worker.execution.staging import Download, HostDownload, HostStaging, Staging, Tensors
from octavo_worker.models.base import Model
from octavo_worker.sampling.logit_edits import LogitEditor
from octavo_worker.sampling.sampler import LogitsOf, Sampler

_STAGING_BYTES = 32 << 20  # a larger step gets a buffer of its own, and no graph
_REPLAYED_LOGITS = 32  # rows at most, because a recording keeps their memory


@dataclass(frozen=True)
class StartedStep:
    """A step whose work has been queued on the device."""

    _sampler: Sampler
    _download: Download | HostDownload

    def is_done(self) -> bool:
        return self._download.is_done()

    def result(self) -> StepResult:
        """Waits for the device, if it is not done."""
        return self._sampler.result(self._download.arrays())


class Runner:
    """Runs the scheduler's steps in order: block moves, a forward pass, and then sampling.

    Between steps it keeps the KV cache, the last tokens sampled, and each sequence's block table
    and logit edits. The scheduler can rebuild all of that on another worker.
    """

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
        self._backend = backend
        self.model = model
        self._shard = shard
        self._block_size = assignment.block_size
        self._vocab_size = assignment.model.vocab_size
        self.cache = backend.kv_cache(model.shape, num_blocks, self._block_size)
        self.block_tables = BlockTables(self._block_size)
        self.logit_editor = LogitEditor(backend, self._vocab_size)
        self._mover = BlockMover(self.cache, num_swap_blocks)
        self._forward = backend.compile(model.forward, self.cache)
        use_graphs = use_graphs and backend.captures_graphs
        on_host = backend.device.type == "cpu" and not use_graphs
        self._staging = HostStaging() if on_host else Staging(backend.device, _STAGING_BYTES)
        sizes = bucket_sizes(assignment.max_num_seqs) if use_graphs else []
        self.graphs = DecodeGraphs(
            backend, self._forward, self._staging.upload, self._block_size, sizes
        )
        # A CPU replays a decode step's head with the rest, so that no Python runs between them.
        self._forward_and_head = None
        if on_host and shard.size == 1:
            self._forward_and_head = backend.compile(
                lambda *inputs: model.head(model.forward(*inputs)).float(), self.cache
            )
        self._last_tokens = torch.zeros(1, dtype=torch.int32, device=backend.device)

    def start(self, step: Step) -> StartedStep:
        """Queues the step's work on the device, and waits for none of it."""
        bucket = self.graphs.bucket_for(step)
        padding = bucket - len(wire.ints(step.query_lens)) if bucket else 0
        batch = batch_arrays(step, self.block_tables.update(step), self._block_size, padding)
        self.logit_editor.update(step)
        sampler = Sampler(self._backend, self._vocab_size, step, batch.positions, self.logit_editor)
        staged = self._staging.upload({**batch._asdict(), **move_arrays(step), **sampler.arrays})

        self._mover.run(step, staged)
        outputs: Tensors = {}
        if step.query_lens:
            logits_of = self._run_model(step, staged, bucket, sampler.samples_every_row)
            outputs = sampler.score(logits_of, staged) | sampler.sample(
                logits_of, staged, self._agree
            )
        return StartedStep(sampler, self._staging.download(outputs))

    def _run_model(
        self, step: Step, staged: Tensors, bucket: int | None, samples_every_row: bool
    ) -> LogitsOf:
        token_ids = staged["token_ids"]
        self._staging.resolve_pending(token_ids, self._last_tokens)
        batch = batch_of(staged, max(array("i", step.query_lens)))
        if (
            self._forward_and_head
            and samples_every_row
            and len(step.token_ids) <= 4 * _REPLAYED_LOGITS
        ):
            logits = self._forward_and_head(token_ids, batch)
            return lambda _rows: logits  # the sampler will ask for all of them
        if bucket and self.graphs.reads(bucket, staged):
            hidden = self.graphs.replay[bucket]()
        else:
            hidden = self._forward(token_ids, batch)
        return lambda rows: self.model.head(hidden[rows]).float()

    def _agree(self, tokens: Tensor) -> Tensor:
        """Takes the first rank's tokens, in case another rank has rounded differently."""
        self._last_tokens = self._shard.all_gather(tokens)[0]
        return self._last_tokens

"""Runs steps on one device."""

from array import array
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import structlog
import torch
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Assignment, Step, StepResult
from octavo_kernels.host_arrays import HostArray
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.sampling import sample_field
from octavo_kernels.reference.cache import TorchCache
from octavo_worker.device.shard import Shard
from octavo_worker.device.staging import HostStaging, Staging
from octavo_worker.execution.batching import batch_arrays, batch_of
from octavo_worker.execution.block_moves import BlockMover, move_arrays
from octavo_worker.execution.block_tables import BlockTables, Chunk
from octavo_worker.execution.graphs import ForwardGraphs, SamplingGraphs, bucket_sizes
from octavo_worker.heads.logit_edits import LogitEditor, resolve_drafts
from octavo_worker.heads.sampler import (
    GRAPH_TOP_LOGPROBS,
    Sampler,
    TokenChooser,
    padded,
    samples_every_row,
)
from octavo_worker.models.base import Model

log = structlog.get_logger()

_STAGING_BYTES = 32 << 20  # a larger step gets a buffer of its own, and no graph
_MAX_FUSED_ROWS = 32  # a recording that includes the head keeps the memory of its logits


class StartedStep(NamedTuple):
    """A step whose work has all been queued on the device."""

    is_done: Callable[[], bool]
    result: Callable[[], StepResult]  # waits for the device, if the step is not done


# Queues a step's sampling. It takes the step again, with any masks that have arrived meanwhile.
StartSampling = Callable[[Step], StartedStep]


def with_result_edit(
    start_sampling: StartSampling, edit: Callable[[StepResult], None]
) -> StartSampling:
    """Has `edit` change the step's result before that is returned."""

    def start(step: Step) -> StartedStep:
        started = start_sampling(step)

        def result() -> StepResult:
            edit(message := started.result())
            return message

        return StartedStep(started.is_done, result)

    return start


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
        logit_editor: LogitEditor | None = None,
    ) -> None:
        self._backend = backend
        self.model = model
        self.shard = shard
        self._vocab_size = assignment.model.vocab_size
        self.cache = backend.kv_cache(model.shape, num_blocks, assignment.block_size)
        self.num_groups = len(model.shape.kv_groups)
        self.block_tables = BlockTables(assignment.block_size, self.num_groups)
        self.logit_editor = logit_editor or LogitEditor(backend, self._vocab_size)
        self._chooser = TokenChooser(backend, self._vocab_size, self.logit_editor, shard)
        self._mover = BlockMover(self.cache, num_swap_blocks)
        self._forward = backend.compile(model.forward, self.cache)
        # On a CPU, Python is slow after each stretch of kernels, whose weights evict its code. So a
        # small step that samples every row runs the head in the same recording.
        self._forward_and_head = backend.compile(
            lambda inputs, context: model.head(model.forward(inputs, context)), self.cache
        )
        self._max_fused_rows = _MAX_FUSED_ROWS if backend.name == "cpu" and shard.size == 1 else 0
        self._staging: HostStaging | Staging = HostStaging()
        self._sample_staging: HostStaging | Staging = self._staging
        self.forward_graphs: ForwardGraphs | None = None
        self.sampling_graphs: SamplingGraphs | None = None
        if backend.device.type != "cpu" or backend.captures_graphs:
            self._prepare_device(assignment, use_graphs and backend.captures_graphs)
        self.num_steps = 0  # that had a forward pass
        # The tokens that the next step's pending tokens stand for.
        self.last_tokens = torch.zeros(1, dtype=torch.int32, device=backend.device)

    def _prepare_device(self, assignment: Assignment, use_graphs: bool) -> None:
        """Makes the staging buffers, and captures the graphs that read them."""
        backend = self._backend
        sizes = bucket_sizes(assignment.max_num_batched_tokens)
        sample_sizes = bucket_sizes(wire.max_samples(assignment.max_num_seqs))
        mask_bytes = 4 * wire.mask_words(self._vocab_size) * sample_sizes[-1]
        staging = self._staging = Staging(backend.device, _STAGING_BYTES)
        sample_staging = self._sample_staging = Staging(backend.device, mask_bytes + (1 << 20))
        if use_graphs:
            log.info("capturing the graphs")
            graphs = ForwardGraphs(backend, self._forward, self.cache, staging, sizes)
            self.forward_graphs = graphs
            self.logit_editor.reserve(assignment.max_num_seqs)
            self.sampling_graphs = SamplingGraphs(
                self._chooser, self.model, graphs.hidden, sample_staging, sample_sizes
            )

    def resize(self, num_blocks: int, num_swap_blocks: int) -> None:
        """Replaces the KV cache with an empty one of another size. The graphs stay valid."""
        assert isinstance(self.cache, TorchCache)  # as on any GPU
        self.cache.resize(num_blocks)
        self._mover = BlockMover(self.cache, num_swap_blocks)

    def start(self, step: Step) -> StartedStep:
        """Queues all of the step's work on the device, and waits for none of it."""
        return self.forward(step)(step)

    def forward(self, step: Step) -> StartSampling:
        """Queues the step up to the end of its forward pass. Sample before the next `forward`."""
        return self.run(step, self.update(step))

    def update(self, step: Step) -> list[Chunk]:
        """The first half of `forward`: updates the sequences' state, and returns the chunks."""
        self.logit_editor.update(step)
        return self.block_tables.update(step)

    def run(self, step: Step, chunks: list[Chunk]) -> StartSampling:
        """The second half of `forward`."""
        graphs = self.forward_graphs
        token_ids = array("i", step.token_ids)
        bucket = graphs.bucket_for(len(token_ids)) if graphs else None
        arrays = batch_arrays(
            self.cache, token_ids, chunks, bucket - len(token_ids) if bucket else 0
        )
        if step.swaps_out or step.swaps_in or step.copies:
            staged = self._staging.upload(arrays | move_arrays(step))
            self._mover.run(step, staged)
        else:
            staged = self._staging.upload(arrays)
        if not token_ids:
            download = self._staging.download({})
            return lambda step: StartedStep(download.is_done, partial(StepResult, id=step.id))

        self.num_steps += 1
        self._staging.resolve_pending(staged["token_ids"], token_ids, self.last_tokens)
        is_fused = len(token_ids) <= self._max_fused_rows and samples_every_row(step)
        if graphs and bucket:
            output = graphs.run(staged, bucket)["hidden"]
        else:
            forward = self._forward_and_head if is_fused else self._forward
            output = forward(staged["token_ids"], batch_of(staged))
        slots, of_head = None, self._backend.adapters.head_slots
        if of_head and not of_head.isdisjoint(arrays.get("adapter_slots", ())):
            slots, bucket = staged["adapter_slots"], None  # the head's graphs have no adapters
        inputs = staged["token_ids"], arrays["positions"], slots
        return partial(
            self._sample, *inputs, output, is_fused, self.sampling_graphs if bucket else None
        )

    def _sample(
        self,
        token_ids: Tensor,
        positions: HostArray,
        slots: Tensor | None,
        output: Tensor,
        is_fused: bool,
        graphs: SamplingGraphs | None,
        step: Step,
    ) -> StartedStep:
        """`output` has each row's hidden state, or if `is_fused` each row's logits."""

        def logits_of(rows: Tensor) -> Tensor:
            return output[rows] if is_fused else self.model.logits(output, rows, slots)

        sampler = Sampler(self._chooser, step, positions)  # while the device runs the forward pass
        bucket = None
        if graphs and sampler.top <= GRAPH_TOP_LOGPROBS:
            bucket = graphs.bucket_for(sampler.num_samples)
        arrays = padded(sampler.arrays, bucket, self._vocab_size) if bucket else sampler.arrays
        staged = self._sample_staging.upload(arrays)
        if "drafted_tokens" in arrays:
            resolve_drafts(arrays, staged, token_ids)
        # Prompt logprobs have no graph, since each of their launches keeps the device busy.
        outputs = sampler.score(logits_of, staged) if sampler.has_logprobs else {}
        if graphs and bucket:
            outputs |= sampler.unpadded(graphs.run(staged, bucket))
        elif sampler.num_samples:
            logits = output if is_fused else logits_of(sample_field(staged["samples"], "row"))
            outputs |= sampler.sample(logits, staged)
        self.last_tokens = outputs.get("tokens", self.last_tokens)
        download = self._staging.download(outputs)
        return StartedStep(download.is_done, lambda: sampler.result(download.arrays()))

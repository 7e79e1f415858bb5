"""Runs a draft model before each step's forward pass, to fill in the step's drafted tokens."""

from array import array
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step, StepResult
from octavo_worker.execution.block_tables import Chunk
from octavo_worker.execution.runner import Runner, StartSampling, with_result_edit

# The same draw seldom gives two models the same unlikely token, so the draft model samples at this
# fraction of the request's temperature.
_COOLING = 0.7


class DraftRunner:
    """Two runners that share their block tables: the target model's, and the draft model's.

    Each pass of the draft model is an ordinary step, whose input is the pending token of the pass
    before. So nothing waits for the device. A drafted token is sampled with the settings and the
    draw that the target will use at its position, which makes the two likely to agree.
    """

    def __init__(self, target: Runner, draft: Runner) -> None:
        self._target = target
        self.draft = draft

    def forward(self, step: Step) -> StartSampling:
        """As `Runner.forward`."""
        target, draft = self._target, self.draft
        chunks = target.update(step)
        if not (step.draft_chunks or step.swaps_out or step.swaps_in or step.copies):
            return target.run(step, chunks)

        samples = list(map(wire.Sample._make, wire.records(step.samples, wire.SAMPLE)))
        draft.last_tokens = target.last_tokens
        known = [target.last_tokens]  # every token that a pending one of the target may stand for
        passes = []
        rows: list[int] = []  # of the drafted tokens, in the order in which they are sampled
        for draft_step, draft_chunks in _passes(step, samples):
            passes.append(draft.run(draft_step, list(map(self._chunk, draft_chunks)))(draft_step))
            if draft_step.samples:
                known.append(draft.last_tokens)
                rows += [samples[each.first_sample + 1].row for each in draft_chunks if each.depth]
        if not rows:
            return target.run(step, chunks)

        token_ids = array("i", step.token_ids)
        for index, row in enumerate(rows, len(known[0])):
            token_ids[row] = wire.pending_token(index)
        step.token_ids = token_ids.tobytes()
        target.last_tokens = torch.cat(known)

        def add_drafts(result: StepResult) -> None:
            drafted = wire.ints(b"".join(each.result().token_ids for each in passes))
            result.draft_token_ids = drafted[np.argsort(rows)].tobytes()

        return with_result_edit(target.run(step, chunks), add_drafts)

    def _chunk(self, chunk: wire.DraftChunk) -> Chunk:
        """The draft model reads only the first KV group, with no adapter and its own RoPE table."""
        table = self._target.block_tables[chunk.sequence_id]
        offset = table.position_offset and self.draft.model.positions.switch_len
        own = table._replace(adapter_slot=0, position_offset=offset)
        return own, chunk.context_len - chunk.query_len, chunk.context_len


def _passes(step: Step, samples: list[wire.Sample]) -> Iterator[tuple[Step, list[wire.DraftChunk]]]:
    """Yields the draft model's steps, each with its chunks."""
    chunks = list(map(wire.DraftChunk._make, wire.records(step.draft_chunks, wire.DRAFT_CHUNK)))
    pairs = array("i", step.masked_samples)
    masks = dict(zip(pairs[::2], pairs[1::2], strict=True))
    draft_step = Step(
        token_ids=step.draft_input_ids,
        swaps_out=step.swaps_out,
        swaps_in=step.swaps_in,
        copies=step.copies,
    )
    while True:
        ends = accumulate(chunk.query_len for chunk in chunks)
        drafting = [
            (chunk, end - 1) for chunk, end in zip(chunks, ends, strict=True) if chunk.depth
        ]
        draft_step.samples = wire.pack_samples(
            _for_draft(samples[chunk.first_sample], row) for chunk, row in drafting
        )
        indices = [chunk.first_sample for chunk, _ in drafting]
        if masked := [(own, masks[index]) for own, index in enumerate(indices) if index in masks]:
            draft_step.masked_samples = np.array(masked, np.int32).tobytes()
            draft_step.masks = step.masks
        yield draft_step, chunks

        going_on = {own: chunk for own, (chunk, _) in enumerate(drafting) if chunk.depth > 1}
        if not going_on:
            return
        draft_step = Step(token_ids=array("i", map(wire.pending_token, going_on)).tobytes())
        chunks = list(map(_one_token_later, going_on.values()))


def _one_token_later(chunk: wire.DraftChunk) -> wire.DraftChunk:
    return chunk._replace(
        query_len=1,
        context_len=chunk.context_len + 1,
        first_sample=chunk.first_sample + 1,
        depth=chunk.depth - 1,
    )


def _for_draft(sample: wire.Sample, row: int) -> wire.Sample:
    temperature = sample.temperature * _COOLING
    return sample._replace(row=row, temperature=temperature, top_logprobs=wire.NO_LOGPROBS)

"""Runs a draft model before each step's forward pass, to fill in the step's drafted tokens."""

from array import array
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step, StepResult
from octavo_worker.execution.runner import Runner, StartedStep

# The same draw seldom gives two models the same unlikely token, so the draft model avoids those.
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

    def start(self, step: Step) -> StartedStep:
        target = self._target
        draft = self.draft
        block_tables = target.update(step)
        chunks = list(map(wire.DraftChunk._make, wire.records(step.draft_chunks, wire.DRAFT_CHUNK)))
        if not (chunks or step.swaps_out or step.swaps_in or step.copies):
            return target.run(step, block_tables)

        samples = list(map(wire.Sample._make, wire.records(step.samples, wire.SAMPLE)))
        draft.last_tokens = target.last_tokens
        known = [target.last_tokens]  # all that the target's pending tokens may stand for
        passes = []
        rows: list[int] = []  # of the drafted tokens, in the order in which they are sampled
        for each, indices in _passes(step, chunks, samples):
            passes.append(draft.run(each, target.block_tables.for_draft_model(each)))
            if indices:
                known.append(draft.last_tokens)
                rows += [samples[index + 1].row for index in indices]
        if not rows:
            return target.run(step, block_tables)

        token_ids = array("i", step.token_ids)
        for index, row in enumerate(rows, len(known[0])):
            token_ids[row] = wire.pending_token(index)
        step.token_ids = token_ids.tobytes()
        target.last_tokens = torch.cat(known)
        started = target.run(step, block_tables)

        def result() -> StepResult:
            drafted = wire.ints(b"".join(each.result().token_ids for each in passes))
            answer = started.result()
            answer.draft_token_ids = drafted[np.argsort(rows)].tobytes()
            return answer

        return StartedStep(started.is_done, result)


def _passes(
    step: Step, chunks: list[wire.DraftChunk], samples: list[wire.Sample]
) -> Iterator[tuple[Step, list[int]]]:
    """The draft model's steps, each with the target's samples that its own stand in for."""
    pairs = array("i", step.masked_samples)
    masks = dict(zip(pairs[::2], pairs[1::2], strict=True))
    each = Step(
        token_ids=step.draft_input_ids,
        swaps_out=step.swaps_out,
        swaps_in=step.swaps_in,
        copies=step.copies,
    )
    while True:
        each.sequence_ids = _pack([chunk.sequence_id for chunk in chunks])
        each.query_lens = _pack([chunk.query_len for chunk in chunks])
        each.context_lens = _pack([chunk.context_len for chunk in chunks])
        ends = accumulate(chunk.query_len for chunk in chunks)
        rows = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.depth]
        chunks = [chunk for chunk in chunks if chunk.depth]
        indices = [chunk.first_sample for chunk in chunks]
        each.samples = b"".join(
            wire.SAMPLE_STRUCT.pack(*_for_draft(samples[index], row))
            for index, row in zip(indices, rows, strict=True)
        )
        if masked := [(own, masks[index]) for own, index in enumerate(indices) if index in masks]:
            each.masked_samples = np.array(masked, np.int32).tobytes()
            each.masks = step.masks
        yield each, indices

        going_on = [own for own, chunk in enumerate(chunks) if chunk.depth > 1]
        if not going_on:
            return
        each = Step(token_ids=_pack(list(map(wire.pending_token, going_on))))
        chunks = [_one_token_later(chunks[own]) for own in going_on]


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


def _pack(values: list[int]) -> bytes:
    return array("i", values).tobytes()

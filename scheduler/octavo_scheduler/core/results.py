"""Applies the results of one worker's steps to its requests."""

import math
from array import array

from octavo_common import wire
from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.request.state import RequestState, Sequence
from octavo_scheduler.core.step.forward import Chunk
from octavo_scheduler.core.step.logprobs import NONE_WANTED
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.core.worker_state import WorkerState
from octavo_scheduler.outputs import (
    LOGPROB_PAIR,
    NO_DETAILS,
    Failure,
    FailureReason,
    Finished,
    Logprobs,
    PromptLogprobs,
    TokenDetails,
)


class Results:
    """Confirms a step's tokens all at once, and gives each token with an event to its task."""

    def __init__(self, worker: WorkerState) -> None:
        self._worker = worker
        self._batch = worker.batch
        self._shared = worker.shared

    def apply(self, step: Step, result: pb.StepResult) -> None:
        batch, lineup = self._batch, step.samples.lineup
        scores, logprobs = step.logprobs.read(result) if step.extras else NONE_WANTED
        for index in step.masks.skipped(result) if step.extras else ():
            if sequence := batch.sequence_of(lineup, index):
                batch.roll_back(sequence)
                self._shared.tasks[sequence.request].note_skip(sequence)
        for chunk in step.forward.chunks:
            if chunk.sequence.epoch == chunk.epoch:
                self._take_chunk(chunk, scores[chunk.scores.start : chunk.scores.stop])
        for sequence, epoch, token, score in step.samples.forced:
            if sequence.epoch == epoch:
                entry = b"" if score is None else scores[score]
                self._take(
                    sequence, token if _is_finite(entry) else wire.NO_TOKEN, TokenDetails(entry)
                )

        drafts = step.drafts.by_sequence if step.extras else {}
        drafted = step.drafts.read(result, logprobs) if drafts else []
        tokens, positions = array("i", result.token_ids).tolist(), step.samples.positions
        for index in batch.confirm(lineup, positions, tokens, drafted, self._shared.outputs):
            if (sequence := batch.sequence_of(lineup, index)) and sequence not in drafts:
                details = TokenDetails(logprobs[index]) if index in logprobs else NO_DETAILS
                self._take(sequence, tokens[index], details)
        for sequence, draft in drafts.items():
            if sequence.draft is draft:
                self.verify(sequence)

    def verify(self, sequence: Sequence) -> None:
        """Goes on verifying the sequence's draft, as far as its samples and masks have come."""
        self._worker.speculator.verify(sequence, self._take)

    def _take_chunk(self, chunk: Chunk, scores: list[Logprobs]) -> None:
        request = chunk.sequence.request
        self._batch.blocks.prefix_cache.publish(chunk.sequence, chunk.end)
        self._shared.quarantine.note_chunk(request, chunk.end)
        if not all(map(_is_finite, scores)):
            self._shared.tasks[request].end_all(self._batch)
            self._shared.outputs.events.append(Failure(request.id, FailureReason.NON_FINITE_LOGITS))
            self._note_ended_sequence(request)
        elif scores:
            request.num_scored += len(scores)
            self._shared.outputs.events.append(PromptLogprobs(request.id, scores))

    def _take(self, sequence: Sequence, token: int, details: TokenDetails) -> None:
        """Takes the result for the sequence's oldest pending token."""
        request = sequence.request
        task = self._shared.tasks[request]
        num_sequences = len(request.sequences)
        self._batch.note_event(sequence, task.watch)
        if token == wire.NO_TOKEN:
            choice = task.fail(sequence, self._batch)
            failure = Failure(request.id, FailureReason.NON_FINITE_LOGITS, choice)
            self._shared.outputs.events.append(failure)
        else:
            task.receive(sequence, token, details, self._batch)
        if len(request.sequences) < num_sequences:
            self._note_ended_sequence(request)

    def _note_ended_sequence(self, request: RequestState) -> None:
        if request.sequences:
            self._worker.recount(request)
        else:
            self._worker.remove(request)
            self._shared.forget(request)
            self._shared.outputs.events.append(Finished(request.id))


def _is_finite(logprobs: Logprobs) -> bool:
    return not logprobs or math.isfinite(LOGPROB_PAIR.unpack_from(logprobs)[1])

"""Ordinary generation, with one choice or several."""

from octavo_scheduler.core.batch.persistent_batch import PersistentBatch
from octavo_scheduler.core.request.state import RequestState, Sequence
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.core.tasks.task import Task
from octavo_scheduler.outputs import CoreOutputs, FinishReason, TokenDetails


class Sampling(Task):
    """Computes the prompt once, and then forks it into `n` choices that share its blocks."""

    def __init__(self, request: RequestState, outputs: CoreOutputs) -> None:
        super().__init__(request, outputs)
        self.watch = 0 if request.params.logprobs else request.max_len - 1
        self._has_sent_edits = False  # to the worker that the request is on

    def horizon(self, sequence: Sequence) -> int:
        return 0 if self.request.params.logprobs else sequence.stop_len

    def can_sample(self, sequence: Sequence, allows_late_masks: bool) -> bool:
        return True

    def begin(self, sequence: Sequence, step: Step, batch: PersistentBatch) -> list[Sequence]:
        request = self.request
        choices = [sequence]
        if not request.has_forked:  # every choice draws its first token from the same logits
            request.has_forked = True
            choices += [batch.fork(sequence, choice) for choice in range(1, request.params.n)]
            request.sequences = choices[:]
        if not self._has_sent_edits:
            self._has_sent_edits = True
            step.edits.add(request)
        return choices

    def max_draft(self, sequence: Sequence) -> int:
        return sequence.stop_len - sequence.length - 1

    def describe(self, sequence: Sequence, step: Step, sample: int, token_row: int) -> None:
        if self.request.params.logprobs:
            step.logprobs.add_sample(sample, token_row, self.request.params)

    def receive(
        self, sequence: Sequence, token: int, details: TokenDetails, batch: PersistentBatch
    ) -> None:
        is_stop = token in self._stop_ids(sequence)
        sequence.tokens.append(token)
        if is_stop or len(sequence.tokens) >= self.request.max_len:
            details = details._replace(finish=FinishReason.STOP if is_stop else FinishReason.LENGTH)
            self.end(sequence, batch)
        self._outputs.add_token(self.request.streams[sequence.choice], token, details)

    def fail(self, sequence: Sequence, batch: PersistentBatch) -> int:
        self.end(sequence, batch)
        return sequence.choice

    def note_interruption(self) -> None:
        self._has_sent_edits = False

    def _stop_ids(self, sequence: Sequence) -> frozenset[int]:
        """The tokens that would end the sequence, as its next confirmed token."""
        return self.request.params.stop_ids

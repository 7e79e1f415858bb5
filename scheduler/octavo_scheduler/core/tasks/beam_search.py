"""Beam search, with the scores and the stopping rules of transformers."""

from collections.abc import Iterator
from heapq import merge
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from octavo_scheduler.core.batch.persistent_batch import PersistentBatch
from octavo_scheduler.core.request.state import RequestState, Sequence
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.core.tasks.task import Task
from octavo_scheduler.outputs import (
    CoreOutputs,
    FinishReason,
    TokenDetails,
    pack_logprobs,
    unpack_logprobs,
)

_Pairs = list[tuple[int, float]]  # (token id, logprob)


class _Path(NamedTuple):
    """A beam's output, as a list linked from its last token back, so that forks share it."""

    total: float  # the sum of the logprobs
    last: _Pairs  # the last token, and the likeliest tokens at its position
    before: "_Path | None"

    @property
    def token(self) -> int:
        return self.last[0][0]


class _Hypothesis(NamedTuple):
    """A finished beam."""

    score: float
    path: _Path


class BeamSearch(Task):
    """Keeps the `width` likeliest continuations of a prompt, with one sequence for each.

    A beam's next token depends on the results of all the beams, so no step can use a pending token.
    With two steps in flight, a beam search therefore runs in every other step.
    """

    def __init__(self, request: RequestState, outputs: CoreOutputs) -> None:
        super().__init__(request, outputs)
        assert request.params.beam
        self._params, self._beam = request.params, request.params.beam
        self._paths: dict[Sequence, _Path] = {}
        self._candidates: dict[Sequence, _Pairs] = {}  # each beam's likeliest next tokens
        self._finished: list[_Hypothesis] = []  # best first

    def can_sample(self, sequence: Sequence, allows_late_masks: bool) -> bool:
        return not sequence.num_pending

    def describe(self, sequence: Sequence, step: Step, sample: int, token_row: int) -> None:
        step.logprobs.add_sample(sample, token_row, self._params)

    def receive(
        self, sequence: Sequence, token: int, details: TokenDetails, batch: PersistentBatch
    ) -> None:
        self._candidates[sequence] = unpack_logprobs(details.logprobs)[1:]
        if len(self._candidates) < len(self.request.sequences):
            return
        length = sequence.length - len(self.request.prompt)
        survivors = self._select(length)
        if not survivors or self._is_settled(survivors[0][1], length):
            self.end_all(batch)
            self._report()
        else:
            self._extend(survivors, batch)

    def fail(self, sequence: Sequence, batch: PersistentBatch) -> None:
        self.end_all(batch)

    def note_interruption(self) -> None:
        self._candidates.clear()

    def _select(self, length: int) -> list[tuple[Sequence, _Path]]:
        """Records the continuations that end here, and returns the best of those that go on."""
        width = self._beam.width
        is_last = length == self._params.max_tokens
        survivors: list[tuple[Sequence, _Path]] = []
        each_beam = (self._continuations(beam, length) for beam in self.request.sequences)
        for place, (beam, path) in enumerate(merge(*each_beam, key=lambda each: -each[1].total)):
            if place >= width and (is_last or len(survivors) == width):
                break
            if not is_last and path.token not in self._params.stop_ids:
                survivors.append((beam, path))
            elif place < width:
                self._finished.append(_Hypothesis(self._score(path, length), path))
        self._finished = sorted(self._finished, key=attrgetter("score"), reverse=True)[:width]
        return survivors

    def _extend(self, survivors: list[tuple[Sequence, _Path]], batch: PersistentBatch) -> None:
        """Makes the survivors the new beams. A parent is forked only for its further children."""
        parents = {parent for parent, _ in survivors}
        for beam in self.request.sequences:
            if beam not in parents:
                batch.remove(beam)
        self._paths = {}
        for parent, path in survivors:
            self._paths[batch.fork(parent, 0) if parent in self._paths else parent] = path
        for beam, path in self._paths.items():
            beam.tokens.append(path.token)
        self.request.sequences = list(self._paths)
        self._candidates.clear()

    def _continuations(self, beam: Sequence, length: int) -> Iterator[tuple[Sequence, _Path]]:
        """The beam with each candidate, best first. Totals are float32, as in transformers."""
        before = self._paths.get(beam)
        candidates = self._candidates[beam]
        top = candidates[: self._params.top_logprobs]
        for token, logprob in candidates:
            if length > self._params.min_tokens or token not in self._params.stop_ids:
                total = float(np.float32(logprob + (before.total if before else 0)))
                yield beam, _Path(total, [(token, logprob), *top], before)

    def _score(self, path: _Path, length: int) -> float:
        return path.total / float(length**self._beam.length_penalty)

    def _is_settled(self, best: _Path, length: int) -> bool:
        """Whether the search can stop, given `best`, the best of the beams that are still open."""
        if len(self._finished) < self._beam.width:
            return False
        return self._beam.early_stopping or self._score(best, length) <= self._finished[-1].score

    def _report(self) -> None:
        """Reports every token of the best `n` finished beams."""
        for stream, (score, end) in zip(self.request.streams, self._finished, strict=False):
            paths = [end]
            while paths[-1].before:
                paths.append(paths[-1].before)
            is_stop = end.token in self._params.stop_ids
            ending = (FinishReason.STOP if is_stop else FinishReason.LENGTH), score
            for path in reversed(paths):
                logprobs = pack_logprobs(path.last) if self._params.logprobs else b""
                details = TokenDetails(logprobs, *ending) if path is end else TokenDetails(logprobs)
                self._outputs.add_token(stream, path.token, details)

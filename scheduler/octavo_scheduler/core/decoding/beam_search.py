"""Beam search, with the scores and the stopping rules of transformers."""

from collections.abc import Iterable, Iterator
from heapq import merge
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from octavo_scheduler.core.kv.block_manager import BlockManager
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.sequence_group import SequenceGroup, SortKey, StepBuilder
from octavo_scheduler.outputs import Finish, Logprobs, Token
from octavo_scheduler.params import Params


class _Path(NamedTuple):
    """A beam's output, linked from its last token back, so that a fork copies none of it."""

    total: float  # the sum of the logprobs
    last: Logprobs
    before: "_Path | None"

    @property
    def token(self) -> int:
        return self.last[0][0]


class _Hypothesis(NamedTuple):
    score: float
    path: _Path


class BeamSearch(SequenceGroup):
    """Beams advance in lockstep, so they sit out the step after the one that samples them."""

    def __init__(self, key: str, prompt: Iterable[int], params: Params, sort_key: SortKey) -> None:
        super().__init__(key, prompt, params, sort_key)
        assert params.beam
        self._beam = params.beam
        self._paths: dict[Sequence, _Path] = {}
        self._options: dict[Sequence, Logprobs] = {}  # each beam's best next tokens, as they come
        self._finished: list[_Hypothesis] = []  # best first

    def sample(self, sequence: Sequence, step: StepBuilder, block_manager: BlockManager) -> None:
        step.add_sample(self, sequence, max(self._beam.num_options, self.params.top_logprobs))

    def receive(
        self, sequence: Sequence, token: int, logprobs: Logprobs | None, block_manager: BlockManager
    ) -> list[Token]:
        assert logprobs
        self._options[sequence] = logprobs[1:]
        if len(self._options) < len(self.sequences):
            return []
        length = len(sequence.tokens) - len(self.prompt) + 1
        survivors = self._select(length)
        parents, self.sequences, self._paths, self._options = self.sequences, [], {}, {}
        if survivors and not self._is_settled(survivors[0][1], length):
            for parent, path in survivors:
                self.sequences.append(child := block_manager.fork(parent))
                child.tokens.append(path.token)
                self._paths[child] = path
        for parent in parents:
            block_manager.release(parent)
        return [] if self.sequences else self._results()

    def release(self, block_manager: BlockManager) -> None:
        super().release(block_manager)
        self._options.clear()

    def _select(self, length: int) -> list[tuple[Sequence, _Path]]:
        """Files the continuations that end here, and gives the best of those that go on."""
        params, width = self.params, self._beam.width
        survivors: list[tuple[Sequence, _Path]] = []
        each_beam = (self._continuations(beam, length) for beam in self.sequences)
        for place, (beam, path) in enumerate(merge(*each_beam, key=lambda each: -each[1].total)):
            is_last = length == params.max_tokens
            if place >= width and (is_last or len(survivors) == width):
                break
            if not is_last and path.token not in params.stop_ids:
                survivors.append((beam, path))
            elif place < width:
                self._finished.append(_Hypothesis(self._score(path, length), path))
        self._finished = sorted(self._finished, key=attrgetter("score"), reverse=True)[:width]
        return survivors

    def _continuations(self, beam: Sequence, length: int) -> Iterator[tuple[Sequence, _Path]]:
        """Best first. Totals are rounded to float32, as in transformers."""
        before, options = self._paths.get(beam), self._options[beam]
        top = options[: self.params.top_logprobs]
        for token, logprob in options:
            if length > self.params.min_tokens or token not in self.params.stop_ids:
                total = float(np.float32(logprob + (before.total if before else 0)))
                yield beam, _Path(total, [(token, logprob), *top], before)

    def _score(self, path: _Path, length: int) -> float:
        return path.total / float(length**self._beam.length_penalty)

    def _is_settled(self, best: _Path, length: int) -> bool:
        if len(self._finished) < self._beam.width:
            return False
        return self._beam.early_stopping or self._score(best, length) <= self._finished[-1].score

    def _results(self) -> list[Token]:
        events = []
        for choice, (score, end) in enumerate(self._finished[: self.params.n]):
            paths = [end]
            while paths[-1].before:
                paths.append(paths[-1].before)
            for path in reversed(paths):
                logprobs = path.last if self.params.logprobs else None
                events.append(Token(self.key, choice, path.token, logprobs, None))
            finish = Finish.STOP if end.token in self.params.stop_ids else Finish.LENGTH
            events[-1].finish, events[-1].beam_score = finish, score
        return events

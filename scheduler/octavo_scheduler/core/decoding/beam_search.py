"""Beam search, with the scores and the stopping rules of transformers."""

from collections.abc import Iterator
from heapq import merge
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from octavo_scheduler.core.kv.block_manager import BlockManager
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.core.step import Step
from octavo_scheduler.outputs import (
    FinishReason,
    Logprobs,
    Output,
    Token,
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


class BeamSearch(SequenceGroup):
    """Keeps the `width` likeliest continuations of a prompt, one sequence for each.

    Which beams go on depends on all their results. So they cannot use pending tokens, and with two
    steps in flight they run in every other step.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self.params.beam
        self._beam = self.params.beam
        self._paths: dict[Sequence, _Path] = {}
        self._candidates: dict[Sequence, _Pairs] = {}  # each beam's likeliest next tokens
        self._finished: list[_Hypothesis] = []  # best first

    def sample(self, sequence: Sequence, step: Step, block_manager: BlockManager) -> None:
        step.add_sample(self, sequence, max(self._beam.num_candidates, self.params.top_logprobs))

    def receive(
        self, sequence: Sequence, token: int, logprobs: Logprobs, block_manager: BlockManager
    ) -> list[Output]:
        self._candidates[sequence] = unpack_logprobs(logprobs)[1:]
        if len(self._candidates) < len(self.sequences):
            return []
        length = len(sequence.tokens) - len(self.prompt) + 1
        survivors = self._select(length)
        if not survivors or self._is_settled(survivors[0][1], length):
            self.end_all(block_manager)
            return [*self._results()]
        self._extend(survivors, block_manager)
        return []

    def fail(self, sequence: Sequence, block_manager: BlockManager) -> None:
        self.end_all(block_manager)

    def free_blocks(self, block_manager: BlockManager) -> None:
        super().free_blocks(block_manager)
        self._candidates.clear()

    def _select(self, length: int) -> list[tuple[Sequence, _Path]]:
        """Records the continuations that end here, and returns the best of those that go on."""
        width = self._beam.width
        is_last = length == self.params.max_tokens
        survivors: list[tuple[Sequence, _Path]] = []
        each_beam = (self._continuations(beam, length) for beam in self.sequences)
        for place, (beam, path) in enumerate(merge(*each_beam, key=lambda each: -each[1].total)):
            if place >= width and (is_last or len(survivors) == width):
                break
            if not is_last and path.token not in self.params.stop_ids:
                survivors.append((beam, path))
            elif place < width:
                self._finished.append(_Hypothesis(self._score(path, length), path))
        self._finished = sorted(self._finished, key=attrgetter("score"), reverse=True)[:width]
        return survivors

    def _extend(self, survivors: list[tuple[Sequence, _Path]], block_manager: BlockManager) -> None:
        """Makes the survivors the new beams. A parent is forked only for its further children."""
        self._paths = {}
        for parent, path in survivors:
            self._paths[block_manager.fork(parent) if parent in self._paths else parent] = path
        for parent in self.sequences:
            if parent not in self._paths:
                block_manager.free(parent)
        for beam, path in self._paths.items():
            beam.tokens.append(path.token)
        self.sequences = list(self._paths)
        self._candidates.clear()

    def _continuations(self, beam: Sequence, length: int) -> Iterator[tuple[Sequence, _Path]]:
        """The beam with each candidate, best first. Totals are float32, as in transformers."""
        before = self._paths.get(beam)
        candidates = self._candidates[beam]
        top = candidates[: self.params.top_logprobs]
        for token, logprob in candidates:
            if length > self.params.min_tokens or token not in self.params.stop_ids:
                total = float(np.float32(logprob + (before.total if before else 0)))
                yield beam, _Path(total, [(token, logprob), *top], before)

    def _score(self, path: _Path, length: int) -> float:
        return path.total / float(length**self._beam.length_penalty)

    def _is_settled(self, best: _Path, length: int) -> bool:
        """Whether the search stops although beams are still open, of which `best` is the best."""
        if len(self._finished) < self._beam.width:
            return False
        return self._beam.early_stopping or self._score(best, length) <= self._finished[-1].score

    def _results(self) -> list[Token]:
        """Every token of the best `n` finished beams."""
        tokens = []
        for choice, (score, end) in enumerate(self._finished[: self.params.n]):
            paths = [end]
            while paths[-1].before:
                paths.append(paths[-1].before)
            for path in reversed(paths):
                logprobs = pack_logprobs(path.last) if self.params.logprobs else b""
                tokens.append(Token(self.request_id, choice, path.token, logprobs, None))
            is_stop = end.token in self.params.stop_ids
            tokens[-1].finish = FinishReason.STOP if is_stop else FinishReason.LENGTH
            tokens[-1].beam_score = score
        return tokens

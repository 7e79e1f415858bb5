"""One step for a worker: builds its message, and reads the answer to it."""

from array import array
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from octavo_common import wire
from octavo_common.protos import worker_pb2
from octavo_scheduler.core.decoding import sampling
from octavo_scheduler.core.kv.swap import Moves
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.outputs import Logprobs

# With the sequence's epoch. If that has risen since, the sequence has stopped or moved.
Owner = tuple[SequenceGroup, Sequence, int]


class Chunk(NamedTuple):
    owner: Owner
    end: int
    num_scores: int = 0


class Step:
    def __init__(self, step_id: int, block_size: int) -> None:
        self.id, self._block_size = step_id, block_size
        self.admitted: dict[str, int] = {}  # keys, each with its tokens found in the prefix cache
        self.swaps_out: Moves = []
        self.swaps_in: Moves = []
        self.copies: Moves = []
        self.token_ids, self.block_tables = array("i"), array("i")
        self.query_lens, self.context_lens = array("i"), array("i")
        self.chunks: list[Chunk] = []  # a decode may be left out, unless it fills a block
        self.samples: list[bytes] = []
        self.sampled: list[Owner] = []
        self._scores: list[wire.Score] = []
        self._top_logprobs: dict[int, int] = {}  # by sample, for those that want logprobs
        self._edits: list[worker_pb2.LogitEdit] = []

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def is_empty(self) -> bool:
        return not (self.token_ids or self.swaps_out or self.admitted)

    @property
    def groups(self) -> set[SequenceGroup]:
        return {group for group, _, _ in (*self.sampled, *(chunk.owner for chunk in self.chunks))}

    def add_chunk(self, group: SequenceGroup, sequence: Sequence, count: int) -> None:
        start = sequence.num_computed_tokens
        end = sequence.num_computed_tokens = start + count
        scored = group.positions_to_score(sequence, start, end)
        for position in scored:
            index, following = self.num_tokens + position - start, group.prompt[position + 1]
            self._scores.append(wire.Score(index, following, group.params.top_logprobs))
        self.token_ids += sequence.tokens[start:end]
        self.block_tables += sequence.block_table[: -(-end // self._block_size)]
        self.query_lens.append(count)
        self.context_lens.append(end)
        self.chunks.append(Chunk((group, sequence, sequence.epoch), end, len(scored)))

    def add_sample(self, group: SequenceGroup, sequence: Sequence, top_logprobs: int | None) -> int:
        index = len(self.samples)
        if top_logprobs is None:
            top_logprobs = wire.NO_LOGPROBS
        else:
            self._top_logprobs[index] = top_logprobs
        values = group.params.sampling
        self.samples.append(sampling.sample(values, sequence, self.num_tokens - 1, top_logprobs))
        if edit := sampling.logit_edit(group, sequence, index):
            self._edits.append(edit)
        self.sampled.append((group, sequence, sequence.epoch))
        return index

    def message(self) -> worker_pb2.Step:
        return worker_pb2.Step(
            id=self.id,
            token_ids=self.token_ids.tobytes(),
            query_lens=self.query_lens.tobytes(),
            context_lens=self.context_lens.tobytes(),
            block_tables=self.block_tables.tobytes(),
            samples=b"".join(self.samples),
            edits=self._edits,
            scores=array("i", chain(*self._scores)).tobytes(),
            swaps_out=array("i", chain(*self.swaps_out)).tobytes(),
            swaps_in=array("i", chain(*self.swaps_in)).tobytes(),
            copies=array("i", chain(*self.copies)).tobytes(),
        )

    def is_answered_by(self, result: worker_pb2.StepResult, vocab_size: int) -> bool:
        num_logprobs = sum(self._logprob_counts())
        sizes = (len(result.token_ids), len(result.logprob_ids), len(result.logprobs))
        if result.id != self.id or sizes != (4 * len(self.samples), *[4 * num_logprobs] * 2):
            return False
        tokens, alternatives = array("i", result.token_ids), array("i", result.logprob_ids)
        return all(
            not ids or (least <= min(ids) and max(ids) < vocab_size)
            for ids, least in ((tokens, wire.NO_TOKEN), (alternatives, 0))
        )

    def read_logprobs(self, result: worker_pb2.StepResult) -> Iterator[Logprobs]:
        """One list for each score, and then for each sample that wants one."""
        ids, values = wire.ints(result.logprob_ids).tolist(), wire.floats(result.logprobs).tolist()
        pairs, end = list(zip(ids, values, strict=True)), 0
        for count in self._logprob_counts():
            yield pairs[end : (end := end + count)]

    def read_chunks(
        self, logprobs: Iterator[Logprobs]
    ) -> Iterator[tuple[SequenceGroup, Sequence, int, list[Logprobs]]]:
        """Each chunk that still counts: how far it wrote, and the prompt logprobs that it gave."""
        for (group, sequence, epoch), end, num_scores in self.chunks:
            scores = [next(logprobs) for _ in range(num_scores)] if num_scores else []
            if sequence.epoch == epoch:
                yield group, sequence, end, scores

    def read_samples(
        self, result: worker_pb2.StepResult, logprobs: Iterator[Logprobs]
    ) -> Iterator[tuple[Owner, int, Logprobs | None]]:
        entries: list[Logprobs | None] = [None] * len(self.sampled)
        for index in self._top_logprobs:
            entries[index] = next(logprobs)
        return zip(self.sampled, wire.ints(result.token_ids).tolist(), entries, strict=True)

    def _logprob_counts(self) -> list[int]:
        tops = chain((score.top_logprobs for score in self._scores), self._top_logprobs.values())
        return [top + 1 for top in tops]

"""One step for a worker: builds its message, and reads its result."""

import math
from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice, pairwise
from operator import eq
from typing import NamedTuple

import numpy as np

from octavo_common import wire
from octavo_common.logprobs_mode import DEFAULT_MODE
from octavo_common.protos import worker_pb2
from octavo_scheduler.core.adapters import SentPiece
from octavo_scheduler.core.decoding import sampling
from octavo_scheduler.core.kv.swap import Moves
from octavo_scheduler.core.requested_logprobs import RequestedLogprobs
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.core.speculation.drafter import Draft
from octavo_scheduler.outputs import LOGPROB_PAIR, Logprobs

# (group, sequence, epoch when planned). A result is dropped if the epoch has changed.
Owner = tuple[SequenceGroup, Sequence, int]


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence that a step computes."""

    owner: Owner
    end: int  # the position after its last token
    num_scores: int = 0  # how many prompt logprobs it gives


class Step:
    """One iteration's batch for one worker: block moves, a forward pass, and samples.

    The planner fills it, `message` turns it into worker.proto's `Step`, and it is kept until the
    result arrives, to say which sequence each token and logprob belongs to.
    """

    def __init__(self, step_id: int, block_size: int, num_groups: int) -> None:
        self.id = step_id
        self.block_size = block_size
        self._num_groups = num_groups
        self.admits_any = False
        self.adapter_piece: SentPiece | None = None
        # These become the message's fields of the same names.
        self.swaps_out: Moves = []
        self.swaps_in: Moves = []
        self.copies: Moves = []
        self.token_ids = array("i")
        self.query_lens = array("i")
        self.context_lens = array("i")
        self.sequence_ids = array("i")
        self.written_blocks = array("i")
        self.released = array("i")
        self._new_tables: list[worker_pb2.NewBlockTable] = []
        self.new_logit_edits: list[worker_pb2.NewLogitEdits] = []
        self.samples: list[bytes] = []
        self._scores: list[wire.Score] = []
        self._forced_scores: list[wire.Score] = []  # sent after the prompts' scores
        self.masks: dict[int, bytes] = {}  # by sample
        self._requested = RequestedLogprobs()
        self._logprobs_mode: str = DEFAULT_MODE  # the server's, once the step has any logprobs
        self._beam_samples = array("i")
        self._forced_tokens: list[tuple[int, int]] = []
        self.accepted_tokens: list[tuple[int, int]] = []
        self.draft_chunks: list[wire.DraftChunk] = []
        self.draft_input_ids = array("i")
        # These are for reading the result.
        self.drafts: dict[Sequence, Draft] = {}  # in the order of their rows
        self.chunks: list[Chunk] = []  # a decode may be left out, unless it fills a block
        self.sampled: list[Owner] = []  # one for each sample
        self._forced: list[tuple[Owner, int]] = []  # each forced token
        self._top_logprobs: dict[int, int] = {}  # by index, for the samples that want logprobs

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def is_empty(self) -> bool:
        return not (self.token_ids or self.swaps_out or self.admits_any or self.adapter_piece)

    @property
    def groups(self) -> set[SequenceGroup]:
        """The requests that have tokens in the step."""
        return {group for group, _, _ in (*self.sampled, *(chunk.owner for chunk in self.chunks))}

    @property
    def masked_groups(self) -> set[SequenceGroup]:
        """The requests that have a sample with a mask."""
        return {self.sampled[index][0] for index in self.masks}

    def add_chunk(self, group: SequenceGroup, sequence: Sequence, count: int) -> None:
        """Adds the sequence's next `count` uncomputed tokens to the forward pass."""
        if not sequence.is_on_worker:
            self._add_table(group, sequence)
        end = sequence.advance(count)
        start = end - count
        scored = group.positions_to_score(sequence, start, end)
        for position in scored:
            row = self.num_tokens + position - start
            following = group.prompt[position + 1]
            self._scores.append(wire.Score(row, following, group.params.top_logprobs))
            self._logprobs_mode = group.params.logprobs_mode
        self.token_ids += sequence.tokens[start:end]
        self.sequence_ids.append(sequence.id)
        written = slice(
            self._entries_before(start), self._entries_before(end - 1) + self._num_groups
        )
        self.written_blocks += sequence.block_table[written]
        self.query_lens.append(count)
        self.context_lens.append(end)
        self.chunks.append(Chunk((group, sequence, sequence.epoch), end, len(scored)))

    def add_forced_token(
        self, group: SequenceGroup, sequence: Sequence, token: int, is_counted: bool
    ) -> None:
        """Extends the last chunk by a known token. `is_counted` tells the worker's penalties."""
        if group.params.logprobs:
            score = wire.Score(self.num_tokens - 1, token, group.params.top_logprobs)
            self._forced_scores.append(score)
            self._logprobs_mode = group.params.logprobs_mode
            self._requested.add(score.row, group.params.logprob_token_ids)
        if is_counted:
            self._forced_tokens.append((sequence.id, token))
        self._extend_chunk(sequence, token)
        sequence.add_forced_token(token)
        self._forced.append(((group, sequence, sequence.epoch), token))

    def add_draft_token(self, sequence: Sequence, token: int) -> None:
        """Extends the last chunk by a guess at what its last sample will give."""
        self._extend_chunk(sequence, token)
        sequence.add_draft_token(token)

    def add_mask(self, sample_index: int, mask: bytes) -> None:
        self.masks[sample_index] = mask

    def add_sample(self, group: SequenceGroup, sequence: Sequence, top_logprobs: int | None) -> int:
        """Samples the sequence's next token from the last row so far. Returns its index."""
        index = len(self.samples)
        row = self.num_tokens - 1
        if top_logprobs is None:
            top_logprobs = wire.NO_LOGPROBS
        else:
            self._top_logprobs[index] = top_logprobs
            if group.params.beam:
                self._beam_samples.append(index)
            else:
                self._logprobs_mode = group.params.logprobs_mode
            self._requested.add(row, group.params.logprob_token_ids)
        self.samples.append(
            sampling.pack_sample(group.params.sampling, sequence, row, top_logprobs)
        )
        self.sampled.append((group, sequence, sequence.epoch))
        return index

    def message(self) -> worker_pb2.Step:
        masks: dict[bytes, int] = {}  # each distinct one, with its index
        masked = [(index, masks.setdefault(mask, len(masks))) for index, mask in self.masks.items()]
        has_mode = self._logprobs_mode != DEFAULT_MODE
        return worker_pb2.Step(
            id=self.id,
            token_ids=self.token_ids.tobytes(),
            query_lens=self.query_lens.tobytes(),
            context_lens=self.context_lens.tobytes(),
            sequence_ids=self.sequence_ids.tobytes(),
            written_blocks=self.written_blocks.tobytes(),
            released=self.released.tobytes(),
            new_tables=self._new_tables,
            new_logit_edits=self.new_logit_edits,
            samples=b"".join(self.samples),
            scores=_pack_ints(self._scores + self._forced_scores),
            swaps_out=_pack_ints(self.swaps_out),
            swaps_in=_pack_ints(self.swaps_in),
            copies=_pack_ints(self.copies),
            masked_samples=_pack_ints(masked),
            masks=b"".join(masks),
            requested_logprobs=self._requested.pack(),
            logprobs_mode=self._logprobs_mode if has_mode else "",
            raw_samples=self._beam_samples.tobytes() if has_mode else b"",
            forced_tokens=_pack_ints(self._forced_tokens),
            accepted_tokens=_pack_ints(self.accepted_tokens),
            draft_chunks=_pack_ints(self.draft_chunks),
            draft_input_ids=self.draft_input_ids.tobytes(),
            adapter_piece=self.adapter_piece.message if self.adapter_piece else None,
        )

    def is_answered_by(self, result: worker_pb2.StepResult, vocab_size: int) -> bool:
        """Whether the result has this step's id and sizes, and only tokens of the vocabulary."""
        num_logprobs = sum(self._logprob_counts())
        tokens = result.token_ids
        alternatives = result.logprob_ids
        return (
            result.id == self.id
            and len(tokens) == 4 * len(self.samples)
            and len(alternatives) == len(result.logprobs) == 4 * num_logprobs
            and len(result.requested_logprobs) == self._requested.num_bytes
            and len(result.draft_token_ids) == 4 * sum([each.depth for each in self.draft_chunks])
            and _all_within(tokens, wire.NO_TOKEN, vocab_size)
            and _all_within(alternatives, 0, vocab_size)
        )

    def read_logprobs(self, result: worker_pb2.StepResult) -> Iterator[Logprobs]:
        """Each position's logprobs. Pass it to `read_chunks` first, and then to `read_samples`."""
        if not result.logprobs:
            return iter(())
        columns = [wire.ints(result.logprob_ids), wire.ints(result.logprobs)]
        pairs = np.stack(columns, axis=1).tobytes()
        ends = accumulate(count * LOGPROB_PAIR.size for count in self._logprob_counts())
        entries = (pairs[start:end] for start, end in pairwise(chain([0], ends)))
        if not result.requested_logprobs:
            return entries
        rows = [score.row for score in self._scores + self._forced_scores]
        rows += [wire.SAMPLE_STRUCT.unpack(self.samples[index])[0] for index in self._top_logprobs]
        return self._requested.put_into(entries, rows, result.requested_logprobs)

    def read_chunks(
        self, logprobs: Iterator[Logprobs]
    ) -> Iterator[tuple[SequenceGroup, Sequence, int, list[Logprobs] | None]]:
        """Each chunk of a current epoch, with its end and its prompt logprobs.

        The logprobs are None if any is not finite.
        """
        for (group, sequence, epoch), end, num_scores in self.chunks:
            scores = [next(logprobs) for _ in range(num_scores)] if num_scores else []
            if sequence.epoch == epoch:
                is_finite = not scores or all(map(_is_finite, scores))
                yield group, sequence, end, scores if is_finite else None

    def read_samples(
        self, result: worker_pb2.StepResult, logprobs: Iterator[Logprobs]
    ) -> Iterator[tuple[Owner, int, Logprobs]]:
        """The owner, token and logprobs of each forced token, and then of each sample.

        The samples of a sequence with a draft go into that draft instead.
        """
        forced = []
        for owner, token in self._forced:
            entry = next(logprobs) if owner[0].params.logprobs else b""
            forced.append(
                (owner, wire.NO_TOKEN if entry and not _is_finite(entry) else token, entry)
            )
        entries = [b""] * len(self.sampled)
        for index in self._top_logprobs:
            entries[index] = next(logprobs)
        samples = zip(self.sampled, array("i", result.token_ids), entries, strict=True)
        return chain(forced, self._fill_drafts(result, samples) if self.drafts else samples)

    def _fill_drafts(
        self, result: worker_pb2.StepResult, samples: Iterable[tuple[Owner, int, Logprobs]]
    ) -> list[tuple[Owner, int, Logprobs]]:
        """Returns the samples that belong to no draft."""
        drafted = iter(array("i", result.draft_token_ids))
        for each in self.drafts.values() if result.draft_token_ids else ():
            each.tokens[:] = islice(drafted, len(each.tokens))
        others = []
        for owner, token, logprobs in samples:
            if draft := self.drafts.get(owner[1]):
                draft.samples.append((token, logprobs))
            else:
                others.append((owner, token, logprobs))
        return others

    def _extend_chunk(self, sequence: Sequence, token: int) -> None:
        if sequence.num_computed_tokens % self.block_size == 0:
            self.written_blocks += sequence.block_table[-self._num_groups :]
        self.token_ids.append(token)
        self.query_lens[-1] += 1
        self.context_lens[-1] += 1

    def _add_table(self, group: SequenceGroup, sequence: Sequence) -> None:
        """Sends the blocks before the sequence's first chunk, but for those that a sibling has."""
        blocks = sequence.block_table[: self._entries_before(sequence.num_computed_tokens)]
        table = worker_pb2.NewBlockTable(
            sequence_id=sequence.id,
            adapter_slot=group.adapter_slot,
            position_offset=sequence.position_offset,
        )
        siblings = (sequence.parent, *group.sequences)
        if source := next((each for each in siblings if each and each.is_on_worker), None):
            known = source.block_table[: self._entries_before(source.num_computed_tokens)]
            table.source_id = source.id
            table.num_shared = [*map(eq, blocks, known), False].index(False)
        table.blocks = blocks[table.num_shared :].tobytes()
        self._new_tables.append(table)
        sequence.note_table_sent()

    def _entries_before(self, position: int) -> int:
        """How many of a block table's entries come before those of the position's block."""
        return position // self.block_size * self._num_groups

    def _logprob_counts(self) -> list[int]:
        """How many pairs the result has for each score, and for each sample that wants any."""
        tops = [score.top_logprobs for score in self._scores + self._forced_scores]
        tops += self._top_logprobs.values()
        return [top + 1 for top in tops]


def _pack_ints(rows: Moves | list[wire.Score] | list[wire.DraftChunk]) -> bytes:
    return array("i", chain(*rows)).tobytes() if rows else b""


def _all_within(packed: bytes, low: int, end: int) -> bool:
    values = array("i", packed)
    return not values or (low <= min(values) and max(values) < end)


def _is_finite(logprobs: Logprobs) -> bool:
    _, logprob = LOGPROB_PAIR.unpack_from(logprobs)
    return math.isfinite(logprob)

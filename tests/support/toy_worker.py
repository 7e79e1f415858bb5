"""A worker for the toy model, which checks every read and write of its KV cache."""

import random
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import StateChange, StepResult
from tests.support.toy_model import VOCAB_SIZE, Edits, best_tokens, logprob, next_token, variant_of

TOO_LARGE = b"too large"  # an adapter that only a worker that `has_memory` can load


class Slot(tuple):
    """The tokens that a KV slot was computed from. `origin` is its KV group and its variant."""

    origin = None


class StatePiece(NamedTuple):
    """One block of a recurrent state."""

    index: int
    taken: tuple  # the tokens that the matrices have taken
    seen: tuple  # those of the last chunk's sequence, of which the ring holds the latest
    reach: int  # the most tokens that any chunk has seen, which decides what the ring has lost
    variant: object


class ToyWorker:
    """Each slot holds the tokens that its keys and values would have been computed from."""

    def __init__(self, limits):
        self.limits, self.sampled, self.inbox = limits, [], deque()
        self.blocks = [[None] * limits.block_size for _ in range(limits.num_blocks)]
        self.host = [None] * limits.num_swap_blocks
        self.draft_blocks = [[None] * limits.block_size for _ in range(limits.num_blocks)]
        self.draft_host = [None] * limits.num_swap_blocks
        self.draft_accuracy, self.rng, self.num_draft_rows = 0.7, random.Random(0), 0
        self.num_tokens_computed = self.num_copies = 0
        self.tables, self.edits = {}, {}  # by sequence id
        self.variants = {}  # likewise: (adapter slot, whether its positions have switched)
        self.adapters, self.pieces = {}, b""
        self.has_memory = False
        self.late_masks = defaultdict(dict)  # the tokens that each allows, by step and by sample
        self.windows = tuple(getattr(spec, "window", 0) for spec in limits.kv_groups)
        self.num_skipped = 0
        self.states, self.counts = {}, Counter()  # each sequence's blocks; what states went through

    def receive_masks(self, message):
        assert message.step_id in [step.id for step in self.inbox], "its step must come first"
        for index, mask in wire.ints(message.masked_samples).reshape(-1, 2).tolist():
            assert index not in self.late_masks[message.step_id], "sent twice"
            bits = None if mask == wire.NO_MASK else wire.ints(message.masks)[mask]
            self.late_masks[message.step_id][index] = bits

    def run(self, step):
        self._update_sequences(step)
        adapter_failed = step.HasField("adapter_piece") and not self._receive(step.adapter_piece)
        for blocks, host in (self.blocks, self.host), (self.draft_blocks, self.draft_host):
            self._move(step.swaps_out, blocks, host)
            self._move(step.swaps_in, host, blocks)
            self._move(step.copies, blocks, blocks)
        self.num_copies += len(step.copies) // 8
        samples = list(map(wire.Sample._make, wire.records(step.samples, wire.SAMPLE)))
        assert len(samples) <= wire.max_samples(self.limits.max_num_seqs)
        forbidden = [frozenset()] * len(samples)
        masks = self.late_masks.pop(step.id, {})
        skipped = [
            each for each in wire.ints(step.late_samples).tolist() if masks.get(each) is None
        ]
        self.num_skipped += len(skipped)
        for index, mask in wire.ints(step.masked_samples).reshape(-1, 2).tolist():
            masks[index] = wire.ints(step.masks)[mask]
        for index in masks.keys() - skipped:
            forbidden[index] = frozenset(t for t in range(VOCAB_SIZE) if not masks[index] >> t & 1)
        chunks, tokens = list(self._chunk_tables(step)), self._resolved(step.token_ids)
        drafted = self._draft(step, samples, forbidden)
        for row, token in drafted.items():
            tokens[row] = token
        contexts, logprobs = (
            self._forward(self.blocks, chunks, tokens, self.windows),
            [],
        )
        self.num_tokens_computed += len(tokens)
        if self.limits.state_blocks:
            self._recur(step, chunks, contexts)
        for sequence_id, _, end, *_ in wire.records(step.draft_chunks, wire.DRAFT_CHUNK):
            slot = self._slot(self.tables[sequence_id], end - 1, 0)
            assert _read(self.draft_blocks, slot) == _read(self.blocks, slot), "a stale draft cache"
        for index, token, top in np.frombuffer(step.scores, wire.SCORE).tolist():
            logprobs += self._logprobs(contexts[index], token, top)
        self.sampled, counted = [], {}
        for sample, banned in zip(samples, forbidden, strict=True):
            context = contexts[sample.row]
            first_row, _ = counted.get(sample.sequence_id, (sample.row, None))
            self.sampled.append(self._sample(sample, context, banned, sample.row - first_row))
            counted.setdefault(sample.sequence_id, (sample.row, self.sampled[-1]))
            if sample.top_logprobs != wire.NO_LOGPROBS:
                logprobs += self._logprobs(context, max(0, self.sampled[-1]), sample.top_logprobs)
        for index in skipped:
            del counted[samples[index].sequence_id]
            self.sampled[index] = self.rng.randrange(VOCAB_SIZE)
        for sequence_id, (_, token) in counted.items():
            if sequence_id in self.edits and self.edits[sequence_id][0].prompt:
                self.edits[sequence_id][1].append(token)
        return StepResult(
            id=step.id,
            token_ids=np.array(self.sampled, "<i4").tobytes(),
            logprob_ids=np.array([token for token, _ in logprobs], "<i4").tobytes(),
            logprobs=np.array([value for _, value in logprobs], "<f4").tobytes(),
            draft_token_ids=np.array([*drafted.values()], "<i4").tobytes(),
            adapter_failed=adapter_failed,
            skipped_samples=np.array(skipped, "<i4").tobytes(),
        )

    def _recur(self, step, chunks, contexts):
        """Checks that each chunk starts from the state of its own tokens, and writes its saves."""
        changes = {change.sequence_id: change for change in step.state_changes}
        assert len(changes) == len(step.state_changes)
        touched, row = [*set(wire.ints(step.written_blocks).tolist())], 0
        for sequence_id, count, end in chunks:
            row += count
            context, start, variant = (
                tuple(contexts[row - 1]),
                end - count,
                self._variant(sequence_id),
            )
            change = changes.pop(sequence_id, StateChange(position=start, commit=end))
            if change.blocks:
                self.states[sequence_id] = wire.ints(change.blocks).tolist()
            own, reach = self.states[sequence_id], end
            assert change.position <= start + 1 and change.position <= change.commit <= end
            assert end - change.commit <= self.limits.max_state_lag
            for index, block in enumerate(own if change.position else ()):
                (piece,) = self.blocks[block]
                assert piece[:2] == (index, context[: change.position]), "a foreign state"
                assert piece.variant == variant and piece.seen[:start] == context[:start]
                assert piece.reach - change.position <= self.limits.max_state_lag, "a lost input"
                reach = max(end, piece.reach)
            self.counts.update(
                replays=change.position < start,
                resamples=change.position > start,
                snapshots=len(change.snapshots),
            )
            saves = [(own, change.commit, context, reach)]
            positions = [change.position, *(each.position for each in change.snapshots)]
            assert [*positions, change.commit] == sorted([*positions, change.commit])
            for each in change.snapshots:
                blocks = wire.ints(each.blocks).tolist()
                saves.append((blocks, each.position, context[: each.position], each.position))
            for blocks, position, seen, reach in saves:
                assert len(blocks) == self.limits.state_blocks
                touched += blocks
                for index, block in enumerate(blocks):
                    self.blocks[block] = [
                        StatePiece(index, context[:position], seen, reach, variant)
                    ]
        assert not changes and len(set(touched)) == len(touched), "two writers"

    def _receive(self, piece):
        assert 1 <= piece.slot <= self.limits.max_loras
        self.adapters.pop(piece.slot, None)
        self.pieces += piece.data
        if piece.is_last:
            data, self.pieces = self.pieces, b""
            if data == TOO_LARGE and not self.has_memory:
                return False
            self.adapters[piece.slot] = data
        return True

    def _variant(self, sequence_id):
        slot, has_switched = self.variants[sequence_id]
        return variant_of(self.adapters[slot] if slot else b"", has_switched)

    def _update_sequences(self, step):
        for sequence_id in wire.ints(step.released).tolist():
            self.tables.pop(sequence_id, None)
            self.edits.pop(sequence_id, None)
            self.states.pop(sequence_id, None)
        for new in step.new_logit_edits:
            for index, sequence_id in enumerate(wire.ints(new.sequence_ids).tolist()):
                assert sequence_id not in self.edits, "sent twice"
                output = wire.ints(new.outputs[index]).tolist() if new.prompt else []
                self.edits[sequence_id] = new, output
        given = step.accepted_tokens + step.forced_tokens
        for sequence_id, token in wire.ints(given).reshape(-1, 2).tolist():
            self.edits[sequence_id][1].append(token)

    def _draft(self, step, samples, forbidden):
        """The drafted tokens by row. The draft model is the toy model, but wrong at random."""
        chunks = list(map(wire.DraftChunk._make, wire.records(step.draft_chunks, wire.DRAFT_CHUNK)))
        spans = [(c.sequence_id, c.query_len, c.context_len) for c in chunks]
        contexts = self._forward(self.draft_blocks, spans, self._resolved(step.draft_input_ids))
        self.num_draft_rows += len(contexts)
        drafted = {}
        for chunk, (sequence_id, count, end) in zip(chunks, spans, strict=True):
            context, contexts = contexts[count - 1], contexts[count:]
            for depth in range(chunk.depth):
                if depth:
                    span = (sequence_id, 1, end + depth)
                    (context,) = self._forward(self.draft_blocks, [span], [*drafted.values()][-1:])
                    self.num_draft_rows += 1
                index = chunk.first_sample + depth
                token = self._sample(samples[index], context, forbidden[index], depth)
                if token == wire.NO_TOKEN or self.rng.random() > self.draft_accuracy:
                    token = (token + self.rng.randrange(1, VOCAB_SIZE)) % VOCAB_SIZE
                drafted[samples[index + 1].row] = token
        return dict(sorted(drafted.items()))

    def _sample(self, sample, context, forbidden, num_drafted):
        variant = context.origin[1]
        if sample.sequence_id not in self.edits:
            return next_token(context, sample.draw, Edits(forbidden), variant)
        new, output = self.edits[sample.sequence_id]
        if new.prompt and num_drafted:
            output = [*output, *context[-num_drafted:]]
        edits = Edits(
            forbidden.union(
                wire.ints(new.banned_ids).tolist() if len(context) < new.min_len else ()
            ),
            tuple(new.bias_ids + new.bias_values),
            new.presence_penalty,
            tuple(wire.ints(new.prompt).tolist()),
            tuple(output),
        )
        return next_token(context, sample.draw, edits, variant)

    def _chunk_tables(self, step):
        size, written = self.limits.block_size, wire.ints(step.written_blocks).tolist()
        new_tables = {new.sequence_id: new for new in step.new_tables}
        columns = (step.sequence_ids, step.query_lens, step.context_lens)
        for sequence_id, count, end in zip(*(wire.ints(c).tolist() for c in columns), strict=True):
            if new := new_tables.pop(sequence_id, None):
                assert sequence_id not in self.tables, "sent twice"
                shared = self.tables[new.source_id][: new.num_shared] if new.num_shared else []
                self.tables[sequence_id] = shared + wire.ints(new.blocks).tolist()
                self.variants[sequence_id] = new.adapter_slot, bool(new.position_offset)
            table, groups = self.tables[sequence_id], len(self.windows)
            del table[(end - count) // size * groups :]
            assert len(table) == (end - count) // size * groups
            while len(table) // groups * size < end:
                table += [written.pop(0) for _ in range(groups)]
            yield sequence_id, count, end
        assert not written and not new_tables

    def _move(self, moves, source, target):
        origins, destinations = wire.ints(moves).reshape(-1, 2).T.tolist()
        assert len(set(destinations)) == len(destinations), "two writers"
        assert source is not target or not set(origins) & set(destinations)
        for origin, destination in zip(origins, destinations, strict=True):
            target[destination] = list(source[origin])

    def _logprobs(self, context, token, top):
        return [(t, logprob(context, t)) for t in [token, *best_tokens(context, top)]]

    def _slot(self, table, position, group):
        index, offset = divmod(position, self.limits.block_size)
        block = table[index * len(self.windows) + group]
        assert block >= 0, "no block"
        return block, offset

    def _resolved(self, token_ids):
        return [self.sampled[-1 - t] if t < 0 else t for t in wire.ints(token_ids).tolist()]

    def _forward(self, blocks, chunks, tokens, windows=(0,)):
        assert len(tokens) <= self.limits.max_num_batched_tokens
        assert len(chunks) <= self.limits.max_num_seqs
        written = set()
        by_group = [
            self._attend(blocks, chunks, list(tokens), *each, written)
            for each in enumerate(windows)
        ]
        assert all(contexts == by_group[0] for contexts in by_group)
        return by_group[0]

    def _attend(self, blocks, chunks, tokens, group, window, written):
        """A window must be 2 or more, since a token's context is read from the slot before it."""
        contexts, reads = [], []
        for sequence_id, count, end in chunks:
            first = max(0, end - count + 1 - window) if window else 0
            slots = [self._slot(self.tables[sequence_id], i, group) for i in range(first, end)]
            context = _read(blocks, slots[-count - 1]) if end > count else ()
            origin = group, self._variant(sequence_id)
            for block, offset in slots[-count:]:
                assert (block, offset) not in written, "two writers"
                written.add((block, offset))
                if len(blocks[block]) != self.limits.block_size:  # it held a state
                    blocks[block] = [None] * self.limits.block_size
                context = blocks[block][offset] = Slot((*context, tokens.pop(0)))
                context.origin = origin
                contexts.append(context)
            reads.append((first, end, slots, context))
        assert not tokens
        for first, end, slots, context in reads:
            found = [_read(blocks, slot) for slot in slots]
            assert found == [context[: i + 1] for i in range(first, end)], "a foreign read"
            assert {each.origin for each in found} == {context.origin}, "a foreign read"
        return contexts


def _read(blocks, slot):
    return blocks[slot[0]][slot[1]]

"""A worker for the toy model, which checks every read and write of its KV cache."""

from collections import deque

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import StepResult
from tests.support.toy_model import VOCAB_SIZE, Edits, best_tokens, logprob, next_token


class ToyWorker:
    """Each slot holds the tokens that its keys and values would have been computed from."""

    def __init__(self, limits):
        self.limits, self.sampled, self.inbox = limits, [], deque()
        self.blocks = [[None] * limits.block_size for _ in range(limits.num_blocks)]
        self.host = [None] * limits.num_swap_blocks
        self.num_tokens_computed = self.num_copies = 0
        self.tables, self.edits = {}, {}  # by sequence id

    def run(self, step):
        self._update_sequences(step)
        self._move(step.swaps_out, self.blocks, self.host)
        self._move(step.swaps_in, self.host, self.blocks)
        self.num_copies += self._move(step.copies, self.blocks, self.blocks)
        contexts, logprobs = self._forward(step), []
        for index, token, top in np.frombuffer(step.scores, wire.SCORE).tolist():
            logprobs += self._logprobs(contexts[index], token, top)
        self.sampled = []
        masks = {
            i: wire.ints(step.masks)[m] for i, m in wire.ints(step.masked_samples).reshape(-1, 2)
        }
        for sample in map(wire.Sample._make, np.frombuffer(step.samples, wire.SAMPLE).tolist()):
            context = contexts[sample.row]
            mask = masks.get(len(self.sampled), -1)
            forbidden = frozenset(token for token in range(VOCAB_SIZE) if not mask >> token & 1)
            self.sampled.append(self._sample(sample, context, forbidden))
            if sample.top_logprobs != wire.NO_LOGPROBS:
                logprobs += self._logprobs(context, max(0, self.sampled[-1]), sample.top_logprobs)
        return StepResult(
            id=step.id,
            token_ids=np.array(self.sampled, "<i4").tobytes(),
            logprob_ids=np.array([token for token, _ in logprobs], "<i4").tobytes(),
            logprobs=np.array([value for _, value in logprobs], "<f4").tobytes(),
        )

    def _update_sequences(self, step):
        for sequence_id in wire.ints(step.released).tolist():
            self.tables.pop(sequence_id, None)
            self.edits.pop(sequence_id, None)
        for new in step.new_logit_edits:
            for index, sequence_id in enumerate(wire.ints(new.sequence_ids).tolist()):
                assert sequence_id not in self.edits, "sent twice"
                output = wire.ints(new.outputs[index]).tolist() if new.prompt else []
                self.edits[sequence_id] = new, output
        for sequence_id, token in wire.ints(step.forced_tokens).reshape(-1, 2).tolist():
            self.edits[sequence_id][1].append(token)

    def _sample(self, sample, context, forbidden):
        if sample.sequence_id not in self.edits:
            return next_token(context, sample.draw, Edits(forbidden))
        new, output = self.edits[sample.sequence_id]
        edits = Edits(
            forbidden.union(
                wire.ints(new.banned_ids).tolist() if len(context) < new.min_len else ()
            ),
            tuple(new.bias_ids + new.bias_values),
            new.presence_penalty,
            tuple(wire.ints(new.prompt).tolist()),
            tuple(output),
        )
        token = next_token(context, sample.draw, edits)
        if new.prompt:
            output.append(token)
        return token

    def _chunk_tables(self, step):
        size, written = self.limits.block_size, wire.ints(step.written_blocks).tolist()
        new_tables = {new.sequence_id: new for new in step.new_tables}
        columns = (step.sequence_ids, step.query_lens, step.context_lens)
        for sequence_id, count, end in zip(*(wire.ints(c).tolist() for c in columns), strict=True):
            if new := new_tables.pop(sequence_id, None):
                assert sequence_id not in self.tables, "sent twice"
                shared = self.tables[new.source_id][: new.num_shared] if new.num_shared else []
                self.tables[sequence_id] = shared + wire.ints(new.blocks).tolist()
            table = self.tables[sequence_id]
            del table[(end - count) // size :]
            assert len(table) == (end - count) // size
            while len(table) * size < end:
                table.append(written.pop(0))
            yield table, count, end
        assert not written and not new_tables

    def _move(self, moves, source, target):
        origins, destinations = wire.ints(moves).reshape(-1, 2).T.tolist()
        assert len(set(destinations)) == len(destinations), "two writers"
        assert source is not target or not set(origins) & set(destinations)
        for origin, destination in zip(origins, destinations, strict=True):
            target[destination] = list(source[origin])
        return len(origins)

    def _logprobs(self, context, token, top):
        return [(t, logprob(context, t)) for t in [token, *best_tokens(context, top)]]

    def _forward(self, step):
        size = self.limits.block_size
        tokens = [self.sampled[-1 - t] if t < 0 else t for t in wire.ints(step.token_ids).tolist()]
        assert len(tokens) <= self.limits.max_num_batched_tokens
        assert len(wire.ints(step.query_lens)) <= self.limits.max_num_seqs
        self.num_tokens_computed += len(tokens)

        contexts, reads, written = [], [], set()
        for table, count, end in self._chunk_tables(step):
            slots = [(table[position // size], position % size) for position in range(end)]
            context = self._read(slots[end - count - 1]) if end > count else ()
            for block, offset in slots[end - count :]:
                assert (block, offset) not in written, "two writers"
                written.add((block, offset))
                context = self.blocks[block][offset] = (*context, tokens.pop(0))
                contexts.append(context)
            reads.append((slots, context))
        assert not tokens
        for slots, context in reads:
            own = [context[: i + 1] for i in range(len(slots))]
            assert [self._read(slot) for slot in slots] == own, "a foreign read"
        return contexts

    def _read(self, slot):
        return self.blocks[slot[0]][slot[1]]

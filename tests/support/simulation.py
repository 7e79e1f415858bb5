"""Drives the scheduling core with workers that have a memory but no model."""

import random
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler.core.draws import Draws
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.core.sequence_group import Status
from octavo_scheduler.grammar.messages import Continuation
from octavo_scheduler.outputs import Failure, MaskWanted, PromptLogprobs, unpack_logprobs
from octavo_scheduler.params import BeamParams, Grammar, Params
from octavo_scheduler.transitions import Admitted

VOCAB_SIZE = 11
GRAMMAR = Grammar("", "", end_id=9)


def overflows(context):
    """Whether the logits are not finite. Only prompts that start with 0 are at risk."""
    return context[0] == 0 and tuple(context[-2:]) in ((7, 10), (4, 6))


def logprob(context, token):
    """Depends on every token, so that any wrong read changes the answer. Its sums are exact."""
    return -(hash((*context, token)) % 509 + 1) / 64


def best_tokens(context, count):
    return sorted(range(VOCAB_SIZE), key=lambda token: -logprob(context, token))[:count]


def next_token(context, chance, edits):
    """Depends on the edits as well, so that a wrong bias, count or ban changes the answer."""
    if overflows(context):
        return wire.NO_TOKEN
    allowed = [token for token in range(VOCAB_SIZE) if token not in edits.banned]
    return allowed[hash((*context, chance, *edits[1:])) % len(allowed)]


class Edits(NamedTuple):
    """What is done to one sample's logits."""

    banned: frozenset = frozenset()
    bias: tuple = ()
    penalty: float = 0.0
    prompt: tuple = ()
    output: tuple = ()


def grammar_allows(prompt, output):
    """The tokens that may follow, and whether the answer may end. Half of the tokens are forced."""
    rng = random.Random(hash((*prompt, -1, *output)))
    count = rng.choices([0, 1, 2, 5], [1, 12, 6, 6])[0]
    return frozenset(rng.sample(range(GRAMMAR.end_id), count)), not count or rng.random() < 0.15


def continuation(prompt, output):
    forced = []
    while len((state := grammar_allows(prompt, output + forced))[0]) == 1 and not state[1]:
        forced += state[0]
    mask = sum(1 << token for token in state[0]).to_bytes(4, "little")
    return Continuation(tuple(forced), mask, state[1])


def expected_sample(prompt, params, choice):
    """Ends with NO_TOKEN if the choice fails."""
    sampling, output = params.sampling, []
    bias = tuple(sampling.logit_bias.ids + sampling.logit_bias.values)
    while len(output) < max(1, params.max_tokens):
        ends = params.stop_ids if len(output) >= params.min_tokens else frozenset()
        banned = params.stop_ids - ends
        if params.grammar:
            allowed, can_end = grammar_allows(prompt, output)
            ends = {GRAMMAR.end_id} if not allowed else ends if can_end else set()
            banned = frozenset(range(VOCAB_SIZE)) - allowed - ends
        edits = Edits(banned, bias)
        if sampling.has_penalty:
            edits = Edits(*edits[:2], sampling.presence_penalty, tuple(prompt), tuple(output))
        context = (*prompt, *output)
        draw = Draws(sampling.seed, choice).at(len(context))
        output.append(next_token(context, draw, edits))
        if output[-1] in ends or output[-1] == wire.NO_TOKEN:
            break
    return output


def expected_beams(prompt, params):
    """Beam search with no cache, over the whole vocabulary. None if it fails."""
    beams, ended, width = [(0, [])], [], params.beam.width
    for length in range(1, params.max_tokens + 1):
        if any(overflows(prompt + output) for _, output in beams):
            return None
        options = [
            (total + logprob(prompt + output, token), [*output, token])
            for total, output in beams
            for token in best_tokens(prompt + output, VOCAB_SIZE)
        ]
        options.sort(key=lambda option: -option[0])
        beams = [
            o for o in options if length < params.max_tokens and o[1][-1] not in params.stop_ids
        ]
        ended += [(o[0] / length, o[1]) for o in options[:width] if o not in beams]
        beams, ended = beams[:width], sorted(ended, key=lambda end: -end[0])[:width]
        if not beams or (len(ended) == width and beams[0][0] / length <= ended[-1][0]):
            break
    return [output for _, output in ended[: params.n]]


class ModelWorker:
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


class Simulation:
    def __init__(self, **settings):
        self.core, self.workers, self.requests = Scheduler(**settings, notify=self._note), {}, {}
        self.outputs, self.scores = defaultdict(list), defaultdict(list)  # by (key, choice); by key
        self.ended = set()  # (key, choice)
        self.cut_short = set()  # by a cancel, a stop string or a full queue
        self.stop_after = {}  # tokens, by (key, choice): what a stop string does
        self.stop_delay = 0  # steps, before the core hears of a stop string
        self.finished, self.cached_tokens, self._is_running = [], {}, {}
        self.sent = []  # every step, serialised
        self._late_stops = []  # (when, key, choice)
        self._clock = 0
        self.mask_delay = 0  # steps; a mask that takes any is reported to be late
        self._late_masks = []  # (when, key, choice, continuation)
        self.logprobs = defaultdict(list)  # by (key, choice)

    def add_worker(self, name="w", **settings):
        defaults = {"num_blocks": 64, "block_size": 4, "max_num_seqs": 8}
        self.workers[name] = ModelWorker(
            Limits(**defaults | {"max_num_batched_tokens": 16} | settings)
        )
        self.core.add_worker(name, self.workers[name].limits)
        return self.workers[name]

    def remove_worker(self, name, crashed=False):
        del self.workers[name]
        guilty = [each.request_id for each in self.core.remove_worker(name, crashed=crashed)]
        for key in guilty:
            self.cancel(key)
        return guilty

    def pool(self, name="w"):
        return self.core.planners[name].block_manager.pool

    def add(self, key, prompt, arrival=0.0, beam_width=None, **settings):
        if beam_width:
            settings["beam"] = BeamParams(
                beam_width, beam_width + len(settings.get("stop_ids", ()))
            )
        self.requests[key] = (prompt, Params(**settings))
        start = continuation(prompt, []) if settings.get("grammar") else None
        self.core.add(key, *self.requests[key], arrival, start=start)
        for shed in self.core.shed([key]):
            self.cancel(shed)
            return shed
        return None

    def cancel(self, key):
        self.cut_short |= {(key, choice) for choice in range(self.requests[key][1].n)}
        self.core.cancel(key)

    def plan(self):
        for name, step in self.core.plan():
            self.workers[name].inbox.append(step.message())
            self.sent.append(step.message().SerializeToString())

    def _note(self, transition):
        is_admitted = isinstance(transition, Admitted)
        assert is_admitted != self._is_running.get(transition.request_id, False), "one was missed"
        self._is_running[transition.request_id] = is_admitted
        if is_admitted:
            self.cached_tokens.setdefault(transition.request_id, transition.cached_tokens)

    def finish_step(self, name="w"):
        worker = self.workers[name]
        outputs, finished = self.core.apply(name, worker.run(worker.inbox.popleft()))
        for event in outputs:
            if isinstance(event, PromptLogprobs):
                self.scores[event.request_id] += [unpack_logprobs(e)[0] for e in event.entries]
                continue
            choice = event.request_id, event.choice
            assert choice not in self.ended
            if isinstance(event, MaskWanted):
                following = continuation(self.requests[event.request_id][0], self.outputs[choice])
                delay = self.mask_delay * (event.token_id % 2)
                self._late_masks.append((self._clock + delay, *choice, following))
                if delay:
                    self.core.set_continuation(*choice, None)
                continue
            assert choice not in self.cut_short or choice in [s[1:] for s in self._late_stops]
            if isinstance(event, Failure):
                self.outputs[choice].append(wire.NO_TOKEN)
                self.ended.add(choice)
                continue
            self.outputs[choice].append(event.token_id)
            self.logprobs[choice] += unpack_logprobs(event.logprobs)[:1]
            if event.finish:
                self.ended.add(choice)
            elif self.stop_after.get(choice) == len(self.outputs[choice]):
                self.cut_short.add(choice)
                self._late_stops.append((self._clock + self.stop_delay, *choice))
        self.finished += finished
        for stop in [stop for stop in self._late_stops if stop[0] <= self._clock]:
            self._late_stops.remove(stop)
            self.core.stop_choice(*stop[1:])
        self._clock += 1

    def step(self):
        for due in [each for each in self._late_masks if each[0] < self._clock]:
            self._late_masks.remove(due)
            self.core.set_continuation(*due[1:])
        self.plan()
        busy = [name for name, worker in self.workers.items() if worker.inbox]
        for name in busy:
            self.finish_step(name)
        self._clock += not busy
        return bool(busy or self._late_masks)

    def run_to_end(self):
        for _ in range(20_000):
            if not self.step():
                break
        assert not self.core.groups and not len(self.core.queue)
        for key in self.requests:
            self._check_answer(key)
        for planner in self.core.planners.values():
            assert planner.block_manager.pool.num_used == planner.swap_space.pool.num_used == 0
            assert not planner.block_manager.prefix_cache.promised
            assert not (planner.num_seq_slots_taken or planner.admission.num_blocks)
        for name, worker in self.workers.items():
            to_be_released = set(self.core.planners[name].block_manager.released)
            assert worker.tables.keys() | worker.edits.keys() <= to_be_released

    def _check_answer(self, key):
        prompt, params = self.requests[key]
        scores = [(prompt[i], logprob(prompt[:i], prompt[i])) for i in range(1, len(prompt))]
        answers = [expected_sample(prompt, params, choice) for choice in range(params.n)]
        if params.beam and (answers := expected_beams(prompt, params)) is None:
            assert (key, None) in self.ended or (key, 0) in self.cut_short
            return
        for index, expected in enumerate(answers):
            output = self.outputs[key, index]
            if params.grammar and wire.NO_TOKEN in expected:  # a forced token needs no logits
                continue
            if params.logprobs:
                tokens = [token for token in output if token != wire.NO_TOKEN]
                wanted = [(t, logprob(prompt + tokens[:i], t)) for i, t in enumerate(tokens)]
                assert self.logprobs[key, index] == wanted
            if (key, index) in self.cut_short:
                assert output == expected[: len(output)]
            else:
                assert output == expected and (key, index) in self.ended
            if output:
                assert self.scores[key] == (scores if params.prompt_logprobs else [])

    def check_blocks(self):
        for planner in self.core.planners.values():
            pool, size = planner.block_manager.pool, planner.limits.block_size
            holders = [0] * pool.num_blocks
            for sequence in (s for group in planner.running for s in group.sequences):
                assert len(sequence.block_table) <= -(-len(sequence.tokens) // size)
                for block in sequence.block_table:
                    holders[block] += 1
            assert holders == pool.ref_counts
            assert pool.num_free == holders.count(0)
            swapped = [g.swapped for g in self.core.queue if g.swapped]
            here = [s.tables.values() for s in swapped if s.space is planner.swap_space]
            on_host = {block for tables in here for table in tables for block in table}
            assert planner.swap_space.pool.num_used == len(on_host)
            assert len(planner.in_flight) <= planner.limits.steps_in_flight
            placed = [reservation.group for reservation in planner.admission.reservations]
            assert all(group.planner is planner for group in planner.running + placed)
            slots = sum(group.num_seq_slots for group in planner.running + placed)
            assert slots == planner.num_seq_slots_taken <= planner.limits.max_num_seqs
        waiting = {g for g in self.core.groups.values() if g.status is not Status.RUNNING}
        assert waiting == set(self.core.queue)

"""Drives the scheduling core with workers that have a memory but no model."""

from collections import defaultdict, deque

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler.core.decoding.sampling import draw
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.outputs import PromptLogprobs, unpack_logprobs
from octavo_scheduler.params import BeamParams, Params

VOCAB_SIZE = 11


def logprob(context, token):
    """Depends on every token, so that any wrong read changes the answer. Its sums are exact."""
    return -(hash((*context, token)) % 509 + 1) / 64


def best_tokens(context, count):
    return sorted(range(VOCAB_SIZE), key=lambda token: -logprob(context, token))[:count]


def next_token(context, chance):
    return hash((*context, chance)) % VOCAB_SIZE


def expected_sample(prompt, params, choice):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max(1, params.max_tokens):
        tokens.append(next_token(tokens, draw(params.sampling.seed, choice, len(tokens))))
        if tokens[-1] in params.stop_ids:
            break
    return tokens[len(prompt) :]


def expected_beams(prompt, params):
    """Beam search with no cache, over the whole vocabulary."""
    beams, ended, width = [(0, [])], [], params.beam.width
    for length in range(1, params.max_tokens + 1):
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

    def run(self, step):
        self._move(step.swaps_out, self.blocks, self.host)
        self._move(step.swaps_in, self.host, self.blocks)
        self.num_copies += self._move(step.copies, self.blocks, self.blocks)
        contexts, logprobs = self._forward(step), []
        for index, token, top in np.frombuffer(step.scores, wire.SCORE).tolist():
            logprobs += self._logprobs(contexts[index], token, top)
        self.sampled = []
        for sample in map(wire.Sample._make, np.frombuffer(step.samples, wire.SAMPLE).tolist()):
            context = contexts[sample.token_index]
            self.sampled.append(next_token(context, sample.draw))
            if sample.top_logprobs != wire.NO_LOGPROBS:
                logprobs += self._logprobs(context, self.sampled[-1], sample.top_logprobs)
        return StepResult(
            id=step.id,
            token_ids=np.array(self.sampled, "<i4").tobytes(),
            logprob_ids=np.array([token for token, _ in logprobs], "<i4").tobytes(),
            logprobs=np.array([value for _, value in logprobs], "<f4").tobytes(),
        )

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
        query_lens, tables = wire.ints(step.query_lens), wire.ints(step.block_tables).tolist()
        assert len(tokens) <= self.limits.max_num_batched_tokens
        assert len(query_lens) <= self.limits.max_num_seqs
        self.num_tokens_computed += len(tokens)

        contexts, reads, written = [], [], set()
        for count, end in zip(query_lens, wire.ints(step.context_lens), strict=True):
            table = [tables.pop(0) for _ in range(-(-end // size))]
            slots = [(table[position // size], position % size) for position in range(end)]
            context = self._read(slots[end - count - 1]) if end > count else ()
            for block, offset in slots[end - count :]:
                assert (block, offset) not in written, "two writers"
                written.add((block, offset))
                context = self.blocks[block][offset] = (*context, tokens.pop(0))
                contexts.append(context)
            reads.append((slots, context))
        assert not tables and not tokens
        for slots, context in reads:
            own = [context[: i + 1] for i in range(len(slots))]
            assert [self._read(slot) for slot in slots] == own, "a foreign read"
        return contexts

    def _read(self, slot):
        return self.blocks[slot[0]][slot[1]]


class Simulation:
    def __init__(self, **settings):
        self.core, self.workers, self.requests = Scheduler(**settings), {}, {}
        self.outputs, self.scores = defaultdict(list), defaultdict(list)  # by (key, choice); by key
        self.ended = set()  # (key, choice)
        self.cut_short = set()  # by a cancel, a stop string or a full queue
        self.stop_after = {}  # tokens, by (key, choice): what a stop string does
        self.finished, self.cached_tokens = [], {}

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
        self.core.add(key, *self.requests[key], arrival)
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
            self.cached_tokens = step.admitted | self.cached_tokens

    def finish_step(self, name="w"):
        worker = self.workers[name]
        for event in self.core.apply(name, worker.run(worker.inbox.popleft())).outputs:
            if isinstance(event, PromptLogprobs):
                self.scores[event.request_id] += [
                    unpack_logprobs(entry)[0] for entry in event.entries
                ]
                continue
            choice = event.request_id, event.choice
            assert choice not in self.ended and choice not in self.cut_short
            self.outputs[choice].append(event.token_id)
            if event.finish:
                self.ended.add(choice)
            elif self.stop_after.get(choice) == len(self.outputs[choice]):
                self.cut_short.add(choice)
                self.core.stop_choice(*choice)
            if event.request_id not in self.core.groups and event.request_id not in self.finished:
                self.finished.append(event.request_id)

    def step(self):
        self.plan()
        busy = [name for name, worker in self.workers.items() if worker.inbox]
        for name in busy:
            self.finish_step(name)
        return bool(busy)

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

    def _check_answer(self, key):
        prompt, params = self.requests[key]
        scores = [(prompt[i], logprob(prompt[:i], prompt[i])) for i in range(1, len(prompt))]
        answers = [expected_sample(prompt, params, choice) for choice in range(params.n)]
        for index, expected in enumerate(
            expected_beams(prompt, params) if params.beam else answers
        ):
            output = self.outputs[key, index]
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

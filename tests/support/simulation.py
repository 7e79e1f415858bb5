"""Drives the scheduling core with workers that have a memory but no model."""

from collections import defaultdict, deque

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler.core.params import Params
from octavo_scheduler.core.planner import Limits
from octavo_scheduler.core.scheduler import Scheduler

VOCAB_SIZE = 11


def next_token(context):
    """Depends on every token, so that any wrong read changes the answer."""
    return hash(tuple(context)) % VOCAB_SIZE


def expected_output(prompt, params):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + params.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in params.stop_ids:
            break
    return tokens[len(prompt) :]


class ModelWorker:
    """Each slot holds the tokens that its keys and values would have been computed from."""

    def __init__(self, limits):
        self.limits, self.slots, self.sampled = limits, {}, []
        self.inbox = deque()
        self.num_tokens_computed = 0

    def run(self, step):
        size = self.limits.block_size
        tokens = [self.sampled[-1 - t] if t < 0 else t for t in wire.ints(step.token_ids).tolist()]
        query_lens, tables = wire.ints(step.query_lens), wire.ints(step.block_tables).tolist()
        assert 0 < len(tokens) <= self.limits.max_num_batched_tokens
        assert len(query_lens) <= self.limits.max_num_seqs
        assert all(0 <= block < self.limits.num_blocks for block in tables)
        self.num_tokens_computed += len(tokens)

        contexts, written = [], set()
        for count, end in zip(query_lens, wire.ints(step.context_lens), strict=True):
            table = [tables.pop(0) for _ in range(-(-end // size))]
            slots = [(table[position // size], position % size) for position in range(end)]
            context = self.slots[slots[end - count - 1]] if end > count else ()
            for slot in slots[end - count :]:
                assert slot not in written, "two writers"
                written.add(slot)
                context = self.slots[slot] = (*context, tokens.pop(0))
                contexts.append((context, slots))
        assert not tables and not tokens
        for context, slots in contexts:
            held = [self.slots[slot] for slot in slots[: len(context)]]
            assert held == [context[: i + 1] for i in range(len(context))], "a foreign read"

        indices = np.frombuffer(step.samples, wire.SAMPLE)["token_index"]
        self.sampled = [next_token(contexts[index][0]) for index in indices]
        return StepResult(id=step.id, token_ids=np.array(self.sampled, "<i4").tobytes())


class Simulation:
    def __init__(self):
        self.core, self.workers = Scheduler(), {}
        self.requests, self.outputs, self.finished = {}, defaultdict(list), []
        self.cancelled = set()

    def add_worker(self, name="w", **settings):
        defaults = {"num_blocks": 64, "block_size": 4, "max_num_seqs": 8}
        defaults |= {"max_num_batched_tokens": 16, "steps_in_flight": 2}
        self.workers[name] = ModelWorker(Limits(**defaults | settings))
        self.core.add_worker(name, self.workers[name].limits)
        return self.workers[name]

    def remove_worker(self, name):
        del self.workers[name]
        self.core.remove_worker(name)

    def add(self, key, prompt, **settings):
        self.requests[key] = (prompt, Params(**settings))
        self.core.add(key, *self.requests[key])

    def cancel(self, key):
        self.cancelled.add(key)
        self.core.cancel(key)

    def plan(self):
        for name, step in self.core.plan():
            self.workers[name].inbox.append(step.message())

    def finish_step(self, name="w"):
        worker = self.workers[name]
        for event in self.core.apply(name, worker.run(worker.inbox.popleft())):
            assert event.key not in self.finished and event.key not in self.cancelled
            self.outputs[event.key].append(event.token_id)
            if event.finish:
                self.finished.append(event.key)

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
        for key, (prompt, params) in self.requests.items():
            output, expected = self.outputs[key], expected_output(prompt, params)
            assert output == (expected[: len(output)] if key in self.cancelled else expected)
            assert key in self.finished or key in self.cancelled
        assert not self.core.sequences and not len(self.core.queue)
        assert all(planner.pool.num_used == 0 for planner in self.core.planners.values())

    def check_blocks(self):
        for planner in self.core.planners.values():
            holders = [0] * planner.pool.num_blocks
            for sequence in planner.running:
                assert len(sequence.block_table) <= planner.pool.blocks_for(len(sequence.tokens))
                for block in sequence.block_table:
                    holders[block] += 1
            assert holders == planner.pool.references
            assert planner.pool.num_free == holders.count(0)
            assert len(planner.in_flight) <= planner.limits.steps_in_flight

"""Drives the scheduling core with toy workers, and checks its answers and its blocks."""

from array import array
from collections import Counter, defaultdict
from dataclasses import replace

from octavo_common import wire
from octavo_scheduler.block_hashes import extend_hashes
from octavo_scheduler.core.kv.block_pool import NO_BLOCK
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.core.sequence_group import Status
from octavo_scheduler.outputs import Failure, MaskWanted, PromptLogprobs, unpack_logprobs
from octavo_scheduler.params import BeamParams, Params
from octavo_scheduler.request import History
from octavo_scheduler.transitions import Admitted
from tests.support.toy_model import (
    continuation,
    expected_beams,
    expected_sample,
    logprob,
    variant_of,
)
from tests.support.toy_worker import ToyWorker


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
        self.num_speculated = Counter()  # likewise

    def add_worker(self, name="w", **settings):
        defaults = {"num_blocks": 64, "block_size": 4, "max_num_seqs": 8}
        self.workers[name] = ToyWorker(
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

    def resume(self, key, rng):
        """Starts a request again, from some of each choice's tokens, as after a broken stream."""
        prompt, params = self.requests[key]
        choices = [(key, index) for index in range(params.n)]
        if params.beam or any(
            c in self.cut_short or wire.NO_TOKEN in self.outputs[c] for c in choices
        ):
            return False
        if not self.outputs[key, 0]:
            return False
        for choice in choices:
            kept = rng.randint(choice == (key, 0), len(self.outputs[choice]))
            if kept < len(self.outputs[choice]):
                self.ended.discard(choice)
            del self.outputs[choice][kept:], self.logprobs[choice][kept:]
        histories = [
            History(each[1], tokens, params.grammar and continuation(prompt, tokens))
            for each in choices
            for tokens in [self.outputs[each][:]]
            if each not in self.ended
        ]
        self.core.cancel(key)
        self._is_running[key] = False
        self._late_masks = [each for each in self._late_masks if each[1] != key]
        start = params.grammar and continuation(prompt, [])
        params = replace(params, prompt_logprobs=False)
        self.core.add(key, prompt, params, start=start, histories=histories)
        return True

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
        self._take(*self.core.apply(name, worker.run(worker.inbox.popleft())))
        for stop in [stop for stop in self._late_stops if stop[0] <= self._clock]:
            self._late_stops.remove(stop)
            self.core.stop_choice(*stop[1:])
        self._clock += 1

    def _take(self, outputs, finished):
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
            self.num_speculated[choice] += event.is_speculated
            if event.finish:
                self.ended.add(choice)
            elif self.stop_after.get(choice) == len(self.outputs[choice]):
                self.cut_short.add(choice)
                self._late_stops.append((self._clock + self.stop_delay, *choice))
        self.finished += finished

    def step(self):
        for due in [each for each in self._late_masks if each[0] < self._clock]:
            self._late_masks.remove(due)
            self._take(*self.core.set_continuation(*due[1:]))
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
        assert not any(account.num_sequences for account in self.core.queue.accounts.values())
        for planner in self.core.planners.values():
            assert planner.block_manager.pool.num_used == planner.swap_space.pool.num_used == 0
            assert not planner.block_manager.prefix_cache.promised
            assert not (planner.num_seq_slots_taken or planner.admission.num_blocks)
            assert not planner.adapters._users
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

    def _check_published(self, worker, planner):
        """Each block of the prefix cache holds the tokens that its hash stands for."""
        size = planner.limits.block_size
        roots = defaultdict(set)  # by variant
        for _, params in self.requests.values():
            for length in (1, 10**6):
                data = b"".join(params.adapter.pieces) if params.adapter else b""
                roots[variant_of(data, bool(params.positions.offset(length)))].add(
                    params.cache_root(length)
                )
        # A block that leaves a window is published as soon as its step has been sent.
        coming = {block for step in worker.inbox for block in _written_by(step)}
        for key, block in planner.block_manager.pool.block_by_hash.items():
            if any(planner.limits.group_windows) and block in coming:
                continue
            *_, context = slots = worker.blocks[block]
            assert slots == [context[: len(context) - size + 1 + i] for i in range(size)]
            ((group, variant),) = {slot.origin for slot in slots}
            tokens = array("i", context)
            hashes = [extend_hashes([], tokens, len(tokens), size, r)[-1] for r in roots[variant]]
            assert key in [each + bytes([group])[:group] for each in hashes]

    def check_blocks(self):
        for name, planner in self.core.planners.items():
            self._check_published(self.workers[name], planner)
            pool, size = planner.block_manager.pool, planner.limits.block_size
            holders = [0] * pool.num_blocks
            for sequence in (s for group in planner.running for s in group.sequences):
                assert planner.block_manager.capacity(sequence) < len(sequence.tokens) + size
                for block in filter(NO_BLOCK.__ne__, sequence.block_table):
                    holders[block] += 1
            assert holders == pool.ref_counts
            assert pool.num_free == holders.count(0)
            swapped = [g.swapped for g in self.core.queue if g.swapped]
            here = [s.tables.values() for s in swapped if s.space is planner.swap_space]
            on_host = {block for tables in here for table in tables for block in table}
            assert planner.swap_space.pool.num_used == len(on_host - {NO_BLOCK})
            assert len(planner.in_flight) <= planner.limits.steps_in_flight
            placed = [reservation.group for reservation in planner.admission.reservations]
            assert all(group.planner is planner for group in planner.running + placed)
            slots = sum(group.num_seq_slots for group in planner.running + placed)
            assert slots == planner.num_seq_slots_taken <= planner.limits.max_num_seqs
        waiting = {g for g in self.core.groups.values() if g.status is not Status.RUNNING}
        assert waiting == set(self.core.queue) and len(waiting) == len(self.core.queue)
        unplaced = waiting - {*self.core.queue.placed, *self.core.queue.stranded}
        assert unplaced == set(self.core.queue.in_turn())


def _written_by(step):
    return [*wire.ints(step.written_blocks), *wire.ints(step.swaps_in)[1::2]]

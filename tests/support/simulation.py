"""Drives the scheduling core with toy workers, and checks its answers and its blocks."""

from array import array
from collections import Counter, defaultdict
from dataclasses import replace

from octavo_common import wire
from octavo_common.cache_specs import FullAttention, SlidingWindow
from octavo_scheduler.block_hashes import extend_hashes
from octavo_scheduler.core import late_masks
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.request.block_table import NO_BLOCK
from octavo_scheduler.core.request.state import Status
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.outputs import (
    NO_DETAILS,
    Failure,
    FailureReason,
    Finished,
    MaskWanted,
    PromptLogprobs,
    unpack_logprobs,
)
from octavo_scheduler.params import BeamParams, Params
from octavo_scheduler.request import History
from octavo_scheduler.transitions import Admitted, Interrupted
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
        self.core, self.workers, self.requests = Scheduler(**settings), {}, {}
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
        self.link_delay, self._on_link = 0, []  # (when, worker, late masks)
        self._streams, self._guilty = [], []
        self.logprobs = defaultdict(list)  # by (key, choice)
        self.num_speculated = Counter()  # likewise

    def add_worker(self, name="w", windows=(0,), **settings):
        settings["kv_groups"] = tuple(SlidingWindow(w) if w else FullAttention() for w in windows)
        defaults = {"num_blocks": 64, "block_size": 4, "max_num_seqs": 8}
        self.workers[name] = ToyWorker(
            Limits(**defaults | {"max_num_batched_tokens": 16} | settings)
        )
        self.core.add_worker(name, self.workers[name].limits)
        return self.workers[name]

    def remove_worker(self, name, crashed=False):
        del self.workers[name]
        self.core.remove_worker(name, crashed=crashed)
        self._take()
        guilty, self._guilty = self._guilty, []
        for key in guilty:
            self.cancel(key)
        return guilty

    def pool(self, name="w"):
        return self.core.workers[name].batch.blocks.pool

    def add(self, key, prompt, arrival=0.0, beam_width=None, **settings):
        if beam_width:
            settings["beam"] = BeamParams(
                beam_width, beam_width + len(settings.get("stop_ids", ()))
            )
        self.requests[key] = (prompt, Params(**settings))
        start = continuation(prompt, []) if settings.get("grammar") else None
        self.core.add(key, *self.requests[key], self._open_streams(key), arrival, start=start)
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
        self._take()
        self._is_running[key] = False
        self._late_masks = [each for each in self._late_masks if each[1] != key]
        start = params.grammar and continuation(prompt, [])
        params = replace(params, prompt_logprobs=False)
        self.core.add(
            key, prompt, params, self._open_streams(key), start=start, histories=histories
        )
        return True

    def plan(self):
        """Half of the late masks take `link_delay` steps to reach their worker."""
        for name, step in self.core.plan():
            self.workers[name].inbox.append(step.message().step)
            self.sent.append(step.message().step.SerializeToString())
        for name, masks in self.core.late_masks():
            delay = self.link_delay * (len(self.sent) % 2)
            self._on_link.append((self._clock + delay, self.workers[name], masks))
        for state in self.core.workers.values():
            assert not late_masks.messages(
                state, [s for t in state.in_flight if t.extras for s in t.masks.owed]
            )
        self._take()

    def finish_step(self, name="w"):
        worker = self.workers[name]
        for each in [each for each in self._on_link if each[0] <= self._clock]:
            self._on_link.remove(each)
            if each[2].step_id in [step.id for step in each[1].inbox]:
                each[1].receive_masks(each[2])
        result = worker.run(worker.inbox.popleft())
        assert self.core.workers[name].in_flight[0].is_answered_by(result, 128)
        self.core.apply(name, result)
        self._take()
        for stop in [stop for stop in self._late_stops if stop[0] <= self._clock]:
            self._late_stops.remove(stop)
            self.core.stop_choice(*stop[1:])
        self._clock += 1

    def _take(self):
        outputs = self.core.outputs.take()
        for index, (stream, token) in enumerate(
            zip(outputs.streams, outputs.token_ids, strict=True)
        ):
            self._take_token(self._streams[stream], token, outputs.details.get(index, NO_DETAILS))
        for event in outputs.events:
            self._take_event(event.request_id, event)

    def _take_token(self, choice, token, details):
        self._check_open(choice)
        self.outputs[choice].append(token)
        self.logprobs[choice] += unpack_logprobs(details.logprobs)[:1]
        self.num_speculated[choice] += details.is_speculated
        if details.finish:
            self.ended.add(choice)
        elif self.stop_after.get(choice) == len(self.outputs[choice]):
            self.cut_short.add(choice)
            self._late_stops.append((self._clock + self.stop_delay, *choice))

    def _take_event(self, key, event):
        match event:
            case Admitted() | Interrupted():
                is_admitted = isinstance(event, Admitted)
                assert is_admitted != self._is_running.get(key, False), "one was missed"
                self._is_running[key] = is_admitted
                if is_admitted:
                    self.cached_tokens.setdefault(key, event.cached_tokens)
            case PromptLogprobs():
                self.scores[key] += [unpack_logprobs(entry)[0] for entry in event.entries]
            case MaskWanted(choice=choice):
                assert (key, choice) not in self.ended
                following = continuation(self.requests[key][0], self.outputs[key, choice])
                delay = self.mask_delay * (event.token_id % 2)
                self._late_masks.append((self._clock + delay, key, choice, following))
                if delay and not self.link_delay:  # a slow link gives no warning
                    self.core.set_continuation(key, choice, None)
            case Failure(reason=FailureReason.CRASHES_WORKERS):
                self._guilty.append(key)
            case Failure(choice=choice):
                self._check_open((key, choice))
                self.outputs[key, choice].append(wire.NO_TOKEN)
                self.ended.add((key, choice))
            case Finished():
                self.finished.append(key)

    def _check_open(self, choice):
        assert choice not in self.ended
        assert choice not in self.cut_short or choice in [stop[1:] for stop in self._late_stops]

    def _open_streams(self, key):
        first = len(self._streams)
        self._streams += [(key, choice) for choice in range(self.requests[key][1].n)]
        return range(first, len(self._streams))

    def step(self):
        for due in [each for each in self._late_masks if each[0] < self._clock]:
            self._late_masks.remove(due)
            self.core.set_continuation(*due[1:])
            self._take()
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
        assert not self.core.requests and not len(self.core.queue)
        for key in self.requests:
            self._check_answer(key)
        assert not any(account.num_sequences for account in self.core.queue.accounts.values())
        for state in self.core.workers.values():
            assert state.batch.blocks.pool.num_used == state.swap_space.pool.num_used == 0
            assert not state.batch.blocks.prefix_cache.promised
            assert not state.swap_space.pool.bundles
            assert not (state.num_seq_slots_taken or state.admission.num_blocks)
            assert not state.adapters._users
        for name, worker in self.workers.items():
            to_be_released = set(self.core.workers[name].batch.released)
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

    def _check_published(self, worker, state):
        """Each block of the prefix cache holds the tokens that its hash stands for."""
        size = state.limits.block_size
        roots = defaultdict(set)  # by variant
        for _, params in self.requests.values():
            for length in (1, 10**6):
                data = b"".join(params.adapter.pieces) if params.adapter else b""
                roots[variant_of(data, bool(params.positions.offset(length)))].add(
                    params.cache_root(length)
                )
        # A block that leaves a window is published as soon as its step has been sent.
        coming = {block for step in worker.inbox for block in _written_by(step)}
        bundles = state.batch.blocks.pool.bundles
        for key, block in state.batch.blocks.pool.block_by_hash.items():
            if (any(worker.windows) or block in bundles) and block in coming:
                continue
            if block in bundles:
                pieces = [worker.blocks[each][0] for each in bundles[block]]
                assert pieces == [pieces[0]._replace(index=i) for i in range(len(pieces))]
                tokens, own = array("i", pieces[0].taken), roots[pieces[0].variant]
                hashes = [extend_hashes([], tokens, len(tokens), size, r)[-1] for r in own]
                assert len(tokens) % size == 0 and key.removesuffix(b"state") in hashes
                continue
            *_, context = slots = worker.blocks[block]
            assert slots == [context[: len(context) - size + 1 + i] for i in range(size)]
            ((group, variant),) = {slot.origin for slot in slots}
            tokens = array("i", context)
            hashes = [extend_hashes([], tokens, len(tokens), size, r)[-1] for r in roots[variant]]
            assert key in [each + bytes([group])[:group] for each in hashes]

    def check_blocks(self):
        for name, state in self.core.workers.items():
            self._check_published(self.workers[name], state)
            pool, size = state.batch.blocks.pool, state.limits.block_size
            swapped = state.shared.swapped
            sequences = [s for request in state.running for s in request.sequences]
            assert state.batch.sequences == {s.row: s for s in sequences}
            holders = [0] * pool.num_blocks
            for sequence in sequences:
                assert state.batch.blocks.capacity(sequence) < sequence.length + size
                for block in filter(NO_BLOCK.__ne__, sequence.block_table.entries()):
                    holders[block] += 1
                if sequence.state:
                    holders[sequence.state.bundle] += 1
            assert holders == pool.ref_counts
            held = {each.state.bundle for each in sequences if each.state}
            bundled = [block for bundle in pool.bundles.values() for block in bundle[1:]]
            assert len(set(bundled)) == len(bundled) and not any(holders[b] for b in bundled)
            snapshots = pool.bundles.keys() - held
            assert snapshots <= set(pool.block_by_hash.values())
            state_blocks = state.limits.state_blocks
            assert len(snapshots) * state_blocks <= pool.num_blocks // 2
            assert pool.num_free == holders.count(0) - len(held) * (state_blocks - 1)
            assert swapped.keys() <= set(self.core.queue)
            here = [s.tables.values() for s in swapped.values() if s.pool is state.swap_space.pool]
            on_host = {block for tables in here for table in tables for block in table.entries()}
            of_states = state_blocks * sum(map(len, here))
            assert state.swap_space.pool.num_used == len(on_host - {NO_BLOCK}) + of_states
            assert len(state.in_flight) <= state.limits.steps_in_flight
            placed = [reservation.request for reservation in state.admission.reservations]
            assert all(each.worker_id == name for each in state.running + placed)
            slots = sum(each.num_seq_slots for each in state.running + placed)
            assert slots == state.num_seq_slots_taken <= state.limits.max_num_seqs
        waiting = {g for g in self.core.requests.values() if g.status is not Status.RUNNING}
        assert waiting == set(self.core.queue) and len(waiting) == len(self.core.queue)
        unplaced = waiting - {*self.core.queue.placed, *self.core.queue.stranded}
        assert unplaced == set(self.core.queue.in_turn())


def _written_by(step):
    snapshots = b"".join(each.blocks for change in step.state_changes for each in change.snapshots)
    return [*wire.ints(step.written_blocks + snapshots), *wire.ints(step.swaps_in)[1::2]]

"""A real engine and engine client in one process, with every message delayed at random.

However late a stop string reaches the scheduler, the answer is that of a scheduler which stops at
the very token. `expected_choice` spells that out.
"""

import asyncio
import codecs
import random
from array import array
from collections import Counter, deque
from types import SimpleNamespace
from unittest.mock import Mock

import uvloop

from octavo_common import wire
from octavo_common.protos import generation_pb2 as pb
from octavo_common.protos import worker_pb2
from octavo_scheduler import messages
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.engine.engine import Engine
from octavo_scheduler.engine.frontends.process import Frontend
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.engine_client import EngineClient
from octavo_scheduler.frontend.pacer import Pacer
from octavo_scheduler.frontend.request import CallInfo, TextOptions, TextRequest
from octavo_scheduler.params import Params, SamplingParams
from octavo_scheduler.request import Request
from octavo_scheduler.state.base import State
from tests.support.servers import joined
from tests.support.toy_model import VOCAB_SIZE, expected_sample
from tests.support.toy_worker import ToyWorker

PIECES = [b"a", b"b", b"ab", b"ba", b" ", b"aab", b"\xc3", b"\xa9", b"", b"b a", b"a"]
STOPS = ["ab", "b a", "aa", "é", "bab", "aaba", " ", "a b"]
SPEC = worker_pb2.Model(vocab_size=VOCAB_SIZE, max_len=40)
VOCABULARY = Mock(bytes_of=PIECES.__getitem__, spelling=str, special_ids={})
MODEL = SimpleNamespace(name="m", spec=SPEC, tokenizer=SimpleNamespace(vocabulary=VOCABULARY))
LIMITS = Limits(40, 2, 24, 24, num_swap_blocks=20)


def expected_choice(request, index):
    """None if the choice fails before it ends."""
    params, decoder, text = (
        request.core.params,
        codecs.getincrementaldecoder("utf-8")("replace"),
        "",
    )
    tokens = expected_sample(list(request.core.prompt), params, index)
    for count, token in enumerate(tokens, 1):
        if token == wire.NO_TOKEN:
            return None
        is_end_token, old_length = token in params.stop_ids, len(text)
        is_last = is_end_token or count == params.max_tokens
        text += decoder.decode(b"" if is_end_token else PIECES[token], is_last)
        found = [
            (start, len(stop), stop)
            for stop in request.text.stop_strings
            for start in range(len(text))
            if text.startswith(stop, start) and start + len(stop) > old_length
        ]
        choice = pb.Choice(
            index=index, token_ids=tokens[:count], text=text, finish_reason="FINISH_REASON_STOP"
        )
        if found and count >= params.min_tokens:
            start, _, choice.matched_stop = min(found)
            choice.text = text[:start]
            return choice
    if is_end_token:
        choice.matched_stop = str(token)
    else:
        choice.finish_reason = pb.FINISH_REASON_LENGTH
    return choice


class World:
    """The engine's router and its one front end, with a queue in place of each socket."""

    def __init__(self, rng):
        self.rng, self.to_engine, self.to_frontend = rng, deque(), deque()
        self.last_messages, self.seen = Counter(), Counter()
        mode = rng.choice(["swap", "recompute"])
        config = SchedulerConfig(
            model="m",
            block_size=2,
            max_num_seqs=24,
            steps_in_flight=rng.randint(1, 2),
            preemption_mode=mode,
        )
        loaded = messages.ModelLoaded(SPEC, None, messages.ModelWeights(), None, b"")
        self.engine = Engine(config, loaded, self, State(config))
        self.frontend = Frontend.__new__(Frontend)
        self.frontend.channel = SimpleNamespace(send=self.to_frontend.append, num_unsent_bytes=0)
        self.frontend.outbox = messages.Outputs()
        self.engine.frontend_joined(self.frontend)
        self.client = EngineClient(config, MODEL, self.to_engine.append, Pacer())
        self.peer = 0
        self.join_worker()

    def start(self, receive):
        self.from_worker = lambda **kind: receive(b"%d" % self.peer, worker_pb2.ToScheduler(**kind))

    def send(self, peer, message):
        if message.HasField("step") and peer == b"%d" % self.peer:
            self.worker.inbox.append(message.step)
        return True

    def join_worker(self):
        self.peer, self.worker = self.peer + 1, ToyWorker(LIMITS)
        self.from_worker(hello={"protocol_version": wire.PROTOCOL_VERSION})
        swap = 20 * (self.client.config.preemption_mode == "swap")
        self.from_worker(
            ready={
                "num_blocks": 40,
                "max_num_batched_tokens": 24,
                "max_num_seqs": 256,
                "num_swap_blocks": swap,
            }
        )

    def replace_worker(self):
        self.from_worker(leave={})
        self.join_worker()

    def run_step(self):
        if self.worker.inbox:
            self.from_worker(result=self.worker.run(self.worker.inbox.popleft()))

    def deliver_to_engine(self):
        if self.to_engine:
            message = self.to_engine.popleft()
            if isinstance(message, messages.StopChoice):
                shared = self.engine._core._shared
                state = shared.requests.get(message.request_id)
                self.seen[
                    state and ("swapped" if state in shared.swapped else state.status.name)
                ] += 1
            self.frontend.receive(message)

    def deliver_to_frontend(self):
        if self.to_frontend:
            message = self.to_frontend.popleft()
            self.last_messages.update(each.request_id for each in getattr(message, "ended", ()))
            self.client.receive(message)

    async def run(self, calls):
        actions = [
            self.run_step,
            self.deliver_to_engine,
            self.deliver_to_frontend,
            self.replace_worker,
        ]
        weights = [10, self.rng.choice([2, 10, 50]), self.rng.choice([10, 50]), 0.2]
        while not calls.done() or self.to_engine or self.to_frontend:
            self.rng.choices(actions, weights)[0]()
            await asyncio.sleep(0)
        self.engine.close()


def random_request(rng, name):
    prompt = array("i", rng.choices([0, 1], k=rng.randint(1, 8)))
    params = Params(
        max_tokens=rng.choice([3, 20, 20]),
        min_tokens=rng.choice([0, 0, 3]),
        stop_ids=frozenset(rng.sample(range(VOCAB_SIZE), rng.randrange(2))),
        sampling=SamplingParams(seed=rng.randrange(99), presence_penalty=rng.choice([0, 0.5])),
        n=rng.randint(1, 3),
    )
    stops = tuple(rng.sample(STOPS, rng.randint(1, 2)))
    return TextRequest(Request(name, 0, prompt, [], params, "prompt", True), "", TextOptions(stops))


async def check_call(world, request):
    """Returns the tokens that its usage counts."""
    expected = [expected_choice(request, index) for index in range(request.core.params.n)]
    async with world.client.submit([request], CallInfo()) as (answer,):
        try:
            received = [message async for message in answer.messages(eager=True)]
        except RequestError as error:
            assert error.reason is Reason.NON_FINITE_LOGITS and None in expected
            return answer.usage.completion_tokens
    assert [joined(received, index) for index in range(len(expected))] == expected
    assert received[-1].usage.completion_tokens == sum(len(c.token_ids) for c in expected)
    world.seen["failed after its stop"] += any(
        wire.NO_TOKEN in expected_sample(list(request.core.prompt), request.core.params, index)
        for index in range(len(expected))
    )
    return received[-1].usage.completion_tokens


async def check_world(seed):
    world = World(rng := random.Random(seed))
    requests = [random_request(rng, f"r{index}") for index in range(8)]
    calls = asyncio.gather(*(check_call(world, request) for request in requests))
    await world.run(calls)
    num_tokens, core = sum(calls.result()), world.engine._core
    assert world.last_messages == Counter(request.core.id for request in requests)
    assert not core.requests and not world.engine._requests
    for planner in core.workers.values():
        assert planner.batch.blocks.pool.num_used == planner.swap_space.pool.num_used == 0
    counted = f'octavo:generation_tokens_total{{model_name="m"}} {num_tokens}.0\n'
    assert counted in world.engine._metrics.render().decode()
    return world.seen


def test_a_stop_string_gives_the_same_answer_however_late_it_arrives():
    seen = sum((uvloop.run(check_world(seed)) for seed in range(200)), Counter())
    for case in ("RUNNING", "PREEMPTED", "swapped", None, "failed after its stop"):
        assert seen[case] >= 3, (case, seen)

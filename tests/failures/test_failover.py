"""Workers come and go under 32 streams, and no stream can tell."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from benchmarks.relay import Relay
from octavo_common import wire
from octavo_common.protos import admin_pb2
from tests.chaos import fleet as chaos
from tests.support import checkpoints, puppet
from tests.support.chat_models import constrained_requests
from tests.support.servers import (
    beam_request,
    fails,
    joined,
    octavo,
    random_prompt,
    request,
    run,
    scheduler,
    wait_until,
)

REQUESTS = [
    beam_request(random_prompt(20), 3, max_tokens=150, ignore_eos=True),
    *(
        request(
            random_prompt(5 + i, i),
            temperature=1,
            seed=i,
            max_tokens=300,
            n=1 + (i % 8 == 0),
            logprobs=True,
        )
        for i in range(23)
    ),
    *constrained_requests(8, max_tokens=300),
]


@pytest.fixture(scope="module")
def fleet(tiny_llama):
    with scheduler(tiny_llama) as server, ExitStack() as stack:
        server.add_worker = lambda **options: stack.enter_context(server.worker(**options))
        server.workers = [server.add_worker(num_blocks=blocks) for blocks in (1024, 700)]
        server.expected = [list(reply.choices) for reply in server.together(REQUESTS)]
        yield server


def disturbed(fleet, action):
    """Runs `action` on the first worker while it decodes, and checks every stream."""
    victim, migrations = fleet.workers[0].popen, fleet.stats().num_migrations

    def read(message):
        messages = list(fleet.api.StreamGenerate(message, timeout=120))
        return [joined(messages, index) for index in range(message.n or 1)]

    def row():
        return next(worker for worker in fleet.stats().workers if worker.pid == victim.pid)

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        first_step, answers = row().num_steps, pool.map(read, REQUESTS)
        wait_until(lambda: row().num_steps > first_step + 20)
        action(victim, row().id)
        assert list(answers) == fleet.expected
    assert fleet.stats().num_migrations > migrations
    assert fleet.is_idle()


def test_a_stopped_worker_whose_late_results_are_ignored(fleet):
    def stop(victim, _):
        victim.suspend()
        wait_until(lambda: len(fleet.ready_workers()) == 1)
        victim.resume()

    disturbed(fleet, stop)
    wait_until(lambda: len(fleet.ready_workers()) == 2)
    assert len(fleet.workers[0].events("model loaded")) == 1


@pytest.mark.slow
def test_a_worker_that_is_cut_off(fleet):
    with Relay(fleet.worker_address) as relay, fleet.worker(scheduler=relay.address) as far:
        fleet.workers.insert(0, far)
        disturbed(fleet, lambda *_: relay.cut())
        fleet.workers.remove(far)


@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM", "DrainWorker"])
def test_a_worker_that_ends(fleet, how):
    def end(victim, worker_id):
        if how == "DrainWorker":
            fleet.admin.DrainWorker(admin_pb2.DrainWorkerRequest(id=worker_id))
        else:
            victim.send_signal(getattr(signal, how))

    disturbed(fleet, end)
    assert fleet.workers.pop(0).popen.wait(30) == (-signal.SIGKILL if how == "SIGKILL" else 0)
    fleet.workers.append(fleet.add_worker(num_blocks=1024))


@pytest.mark.slow
def test_the_only_worker_being_replaced(fleet):
    spare = fleet.workers.pop().popen
    (worker_id,) = [worker.id for worker in fleet.ready_workers() if worker.pid == spare.pid]
    assert octavo("drain", worker_id, "--address", fleet.address).returncode == 0
    assert spare.wait(30) == 0

    def replace(victim, _):
        victim.kill()
        wait_until(lambda: not fleet.is_healthy())
        assert fleet.http("/ready")[0] == 503 and fleet.http("/health")[0] == 200
        fleet.add_worker(num_blocks=1024)

    disturbed(fleet, replace)


def test_other_weights_are_refused(fleet, tmp_path):
    other = checkpoints.write_llama(tmp_path, max_shard_size="100KB", seed=1)
    with run("worker", scheduler=fleet.worker_address, model_path=other) as stranger:
        assert "its weights differ" in stranger.failure()


@pytest.mark.parametrize("state", ["loading", "ready"])
def test_a_drained_worker_that_loses_its_link_still_leaves(bare, state):
    call = bare.start([5], max_tokens=9)  # which keeps the only worker from being retired at once
    with puppet.connect(bare) as worker:
        worker.enrol(bare, state) if state == "ready" else worker.greet(state)
        (row,) = wait_until(lambda: bare.stats().workers)
        bare.admin.DrainWorker(admin_pb2.DrainWorkerRequest(id=row.id))
    wait_until(lambda: not bare.stats().workers)
    with puppet.connect(bare) as worker:
        worker.greet(state)
        assert worker.receive().HasField("retirement")
    call.cancel()
    wait_until(bare.is_idle)


@pytest.mark.parametrize(("tokens", "fingerprint"), [(0, "b"), (1, "a+b")])
def test_an_answer_shows_whose_numerics_it_holds(bare, tokens, fingerprint):
    call, stream = bare.start([5], max_tokens=3), bare.stream([6], max_tokens=3)
    with closing(bare.begin_post("/v1/completions", {"prompt": [7], "max_tokens": 3})) as http:
        wait_until(lambda: bare.stats().num_waiting == 3)
        with puppet.join(bare, fingerprint="a") as worker:
            worker.say([5] * tokens)
            worker.receive()
        with puppet.join(bare, fingerprint="b") as worker:
            worker.answer_until(call.done, 5)
        assert json.load(http.getresponse())["system_fingerprint"] == fingerprint
    assert call.result().fingerprint == list(stream)[-1].fingerprint == fingerprint


def test_draining_an_unknown_worker(fleet):
    with fails("NOT_FOUND", "WORKER_NOT_FOUND", "w0"):
        fleet.admin.DrainWorker(admin_pb2.DrainWorkerRequest(id="w0"))


def test_a_request_that_keeps_killing_workers_fails_alone(bare):
    innocent, poison = bare.start([5, 6], max_tokens=50), bare.start([7, 99])
    wait_until(lambda: bare.stats().num_waiting == 2)
    for _ in range(4):
        with puppet.join(bare) as worker:
            while 99 not in wire.ints((step := worker.receive().step).token_ids):
                worker.reply(step, 5)
    with fails("INTERNAL", "CRASHES_WORKERS"):
        poison.result()
    with puppet.join(bare) as worker:
        worker.answer_until(innocent.done, 5)
    assert innocent.result().choices[0].token_ids == [5] * 50


def test_a_worker_that_keeps_losing_its_link_convicts_nobody(bare):
    call = bare.start([7, 99], max_tokens=1)
    for _ in range(5):
        with puppet.join(bare, process_id="the same") as worker:
            while 99 not in wire.ints((step := worker.receive().step).token_ids):
                worker.reply(step, 5)
    with puppet.join(bare) as worker:
        worker.answer_until(call.done, 5)
    assert call.result().choices[0].token_ids == [5]


@pytest.mark.slow
def test_a_short_chaos_run(tmp_path):
    counts = chaos.run(tmp_path, seconds=8, num_kills=1, seed=1)
    kinds = ("checked", "cancelled", "refused", "migrations", "front end kill", "scheduler kill")
    assert all(counts[kind] for kind in (*kinds, "resumed"))

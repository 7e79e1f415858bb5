"""Front ends that share the ports, fall behind and die, and a scheduler that stops."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from octavo import Client
from octavo_common import wire
from octavo_common.protos import generation_pb2 as pb
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub
from tests.support import puppet
from tests.support.servers import (
    fails,
    has_exited,
    joined,
    random_prompt,
    request,
    run,
    scheduler,
    wait_until,
)

PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def pair(tiny_llama, tmp_path_factory):
    """A scheduler with two front ends, whose model folder has since been deleted."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("pair") / "model")
    with scheduler(folder, api_server_count=2, max_unread_output=1000) as server:
        shutil.rmtree(folder)
        yield server


def frontend_of(server, stack, frontend):
    """A new connection that the system has given to that front end."""

    def connect():
        before = len(frontend.net_connections())
        channel = stack.enter_context(server.own_connection())
        GenerationServiceStub(channel).Tokenize(pb.TokenizeRequest(prompt="one"), timeout=30)
        return len(frontend.net_connections()) > before and channel

    return wait_until(connect)


def test_a_killed_front_end_fails_only_its_own_calls_and_comes_back(pair):
    victim, survivor = pair.frontends(2)
    with ExitStack() as stack:
        lost, kept = (frontend_of(pair, stack, each) for each in (victim, survivor))
        pair.use_channel(kept)
        stack.callback(lambda: pair.use_channel(pair.own_connection()))
        worker = stack.enter_context(puppet.join(pair))
        doomed = GenerationServiceStub(lost).StreamGenerate(request(PROMPT, max_tokens=500))
        stream = GenerationServiceStub(kept).StreamGenerate(request([5], max_tokens=6))
        wait_until(lambda: pair.num_requests() == 2)
        worker.say([5] * 3)
        pair.kill_frontend(victim)
        assert doomed.exception().code() == grpc.StatusCode.UNAVAILABLE
        worker.answer_until(pair.is_idle, 5)
        assert joined(list(stream)).token_ids == [5] * 6
        assert pair.metric("request_failure_total", reason="frontend_exited") == 1
        assert pair.metric("num_frontend_exits_total") == 1
        assert pair.process.await_event("front end exited")["requests_lost"] == 1
        assert frontend_of(pair, stack, *pair.frontends())  # it needed none of the model's files


def test_a_second_octavo_is_refused_even_while_no_front_end_listens(tiny_llama):
    with scheduler(tiny_llama) as server:
        with pytest.raises(RuntimeError, match="Failed to bind"):  # nor may another gRPC server
            grpc.server(ThreadPoolExecutor(1)).add_insecure_port(server.address)
        server.process.popen.suspend()  # so that it starts no other
        (frontend,) = server.frontends()
        frontend.kill()
        wait_until(lambda: has_exited(frontend))
        for name, address in (("grpc_port", server.address), ("http_port", server.http_address)):
            with run("scheduler", tiny_llama, **{name: address.split(":")[1]}) as second:
                assert f"cannot listen on {address}" in second.failure()
        server.process.popen.resume()
        wait_until(lambda: len(server.process.events("front end started")) == 2)
        with server.own_connection() as channel:
            server.use_channel(channel)
            assert server.stats().num_waiting == 0


def test_probes_fail_while_the_schedulers_loop_is_stopped(pair):
    with puppet.join(pair):
        wait_until(pair.is_healthy)
        pair.process.popen.suspend()
        try:
            wait_until(lambda: pair.http("/health")[0] == pair.http("/ready")[0] == 503)
            wait_until(lambda: not pair.is_healthy())
        finally:
            pair.process.popen.resume()
        wait_until(lambda: pair.http("/health")[0] == 200)


def test_a_stopped_front_end_is_not_waited_for_and_its_backlog_is_bounded(pair):
    stopped, other = pair.children("frontend")
    with ExitStack() as stack:
        behind, fine = (frontend_of(pair, stack, each) for each in (stopped, other))
        pair.use_channel(fine)
        stack.callback(lambda: pair.use_channel(pair.own_connection()))
        worker = stack.enter_context(puppet.join(pair))
        settings = {"n": 16, "max_tokens": 250, "logprobs": True, "top_logprobs": 20}
        stream = GenerationServiceStub(behind).StreamGenerate(request([5], **settings))
        wait_until(lambda: pair.stats().num_running)
        stopped.suspend()
        stack.callback(stopped.resume)
        worker.answer_until(pair.is_idle, 5)
        stopped.resume()
        with fails("RESOURCE_EXHAUSTED", "SLOW_READER", "--max-unread-output"):
            list(stream)
    assert not has_exited(stopped)


@pytest.mark.slow
def test_a_frozen_front_end_is_replaced_and_its_stream_goes_on(tiny_llama):
    with (
        scheduler(tiny_llama) as server,
        puppet.join(server) as worker,
        Client(server.address) as client,
    ):
        stream = client.stream(PROMPT, max_tokens=3)
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(next, stream)
            worker.say_after_prompt([7])
            assert first.result().choices[0].token_ids == [7]
            (frozen,) = server.frontends()
            frozen.suspend()
            rest = pool.submit(list, stream)
            assert server.process.await_event("front end frozen")["pid"] == frozen.pid
            worker.answer_until(rest.done, 8)
        assert [token for each in rest.result() for token in each.choices[0].token_ids] == [8, 8]
        assert has_exited(frozen)


def test_waiting_calls_are_counted_and_ranked_and_shed(tiny_llama):
    with (
        scheduler(tiny_llama, max_num_seqs=1, max_queue=1400) as server,
        puppet.join(server) as worker,
    ):
        running = server.start([5], max_tokens=1)
        wait_until(lambda: server.stats().num_running)
        calls = [server.start([6], max_tokens=1, priority=1) for _ in range(1400)]
        wait_until(lambda: server.metric("num_requests_waiting") == 1400)
        with fails("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
            server.generate([6], priority=1)
        urgent = server.start([7], max_tokens=1)
        (shed,) = wait_until(lambda: [call for call in calls if call.done()])
        assert shed.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        worker.say([5, 5])
        assert running.result() and urgent.result()
        assert sum(call.done() for call in calls) == 1
        assert server.metric("error_replies_total", reason="queue_full") == 2
        server.channel.close()
        server.use_channel(server.own_connection())
        wait_until(server.is_idle)


def test_no_prompt_of_a_call_runs_if_another_does_not_fit(bare, worker):
    body = {"prompt": [[5], [6] * 900], "n": 8, "max_tokens": 124}
    with puppet.connect(bare) as small:
        small.send(hello={"protocol_version": wire.PROTOCOL_VERSION})
        small.send(ready={"num_blocks": 57, "max_num_batched_tokens": 256, "max_num_seqs": 256})
        wait_until(lambda: len(bare.ready_workers()) == 2)
        status, _, text = bare.post("/v1/completions", body)
        assert (status, json.loads(text)["error"]["code"]) == (400, "CONTEXT_LENGTH_EXCEEDED")
        for each in (worker, small):
            while each.socket.poll(0):
                assert not each.receive_any().HasField("step")


@pytest.mark.parametrize("faulty", ["plan", "apply", "add"])
def test_an_exception_anywhere_in_the_loop_ends_the_scheduler(tiny_llama, tmp_path, faulty):
    owner = {"add": "Scheduler", "plan": "Planner", "apply": "Results"}[faulty]
    (tmp_path / "sitecustomize.py").write_text(
        "from octavo_scheduler.core.planner import Planner\n"
        "from octavo_scheduler.core.results import Results\n"
        "from octavo_scheduler.core.scheduler import Scheduler\n"
        f"{owner}.{faulty} = lambda *_: 1 / 0\n"
    )
    with (
        scheduler(tiny_llama, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as server,
        puppet.connect(server) as worker,
    ):
        call = server.start(PROMPT)
        if faulty != "add":
            wait_until(server.num_requests)
            worker.enrol(server, is_ready=lambda: True)  # planning may begin, and fail, at once
        if faulty == "apply":
            worker.answer(5)
        assert server.process.popen.wait(30) == 1
        assert call.exception().code() == grpc.StatusCode.UNAVAILABLE
        assert "ZeroDivisionError" in server.process.await_event("internal error")["exception"]


def test_calls_end_unavailable_if_a_front_end_outlives_its_killed_scheduler(tiny_llama, tmp_path):
    # The system's signal to the front end races with the closing of its channel. Here it loses.
    (tmp_path / "sitecustomize.py").write_text(
        "from octavo_common import processes\nprocesses.follow_parent = lambda: None\n"
    )
    with scheduler(tiny_llama, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as server:
        (frontend,) = server.frontends()
        calls = [server.start(PROMPT), server.stream(PROMPT)]
        wait_until(lambda: server.stats().num_waiting == 2)
        server.process.popen.kill()
        assert [call.code() for call in calls] == [grpc.StatusCode.UNAVAILABLE] * 2
        wait_until(lambda: has_exited(frontend))


@pytest.mark.parametrize(
    "faulty", ["_report_dropped_log_lines", "receive"], ids=["task", "callback"]
)
def test_an_exception_in_a_front_end_is_logged_and_its_calls_end_unavailable(
    tiny_llama, tmp_path, faulty
):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules['torch'] = None\n"
        "from octavo_scheduler.frontend.engine_client import EngineClient\n"
        f"sound = EngineClient.{faulty}\n"
        f"EngineClient.{faulty} = lambda c, *a: 1 / 0 if len(c._answers) == 2 else sound(c, *a)\n"
    )
    with scheduler(tiny_llama, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as server:
        calls = [server.start(PROMPT, timeout=60), server.stream(PROMPT, timeout=60)]
        assert [call.code() for call in calls] == [grpc.StatusCode.UNAVAILABLE] * 2
        assert server.process.await_event("front end exited")["status"] == 1
        assert "ZeroDivisionError" in server.process.await_event("internal error")["exception"]

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from octavo.connection import open_channel
from octavo.private_folder import private_folder
from octavo_common import children, wire
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub
from octavo_worker.device import resources
from tests.support import puppet, warm_starts
from tests.support.servers import (
    fails,
    has_exited,
    random_prompt,
    request,
    run,
    scheduler,
    serve,
    wait_until,
)

PROMPT = random_prompt(40)


@pytest.mark.parametrize("how", ["cancel", "disconnect", "deadline"])
@pytest.mark.parametrize("queued", [False, True], ids=["running", "queued"])
@pytest.mark.parametrize("streaming", [False, True], ids=["unary", "streaming"])
def test_a_caller_that_leaves_frees_its_blocks_without_another_step(
    bare, worker, how, queued, streaming
):
    if queued:
        blocker = bare.start(PROMPT, n=8)  # takes every sequence slot
        wait_until(lambda: bare.stats().num_running)
    with open_channel(bare.address) as channel:
        api = GenerationServiceStub(channel)
        method = api.StreamGenerate if streaming else api.Generate.future
        call = method(request(PROMPT, max_tokens=500), timeout=1.5 if how == "deadline" else 60)
        wait_until(lambda: bare.stats().num_waiting if queued else bare.stats().num_running)
        worker.answer(5)
        assert bare.stats().workers[0].num_used_blocks >= 3
        if how == "cancel":
            call.cancel()
        elif how == "disconnect":
            channel.close()
        wait_until(lambda: not bare.stats().num_waiting if queued else bare.is_idle())
    if queued:
        blocker.cancel()
    wait_until(bare.is_idle)


def test_a_failure_in_mid_stream_is_an_error_after_the_good_tokens(bare, worker):
    stream = bare.stream(PROMPT)
    worker.say([5, wire.NO_TOKEN])
    assert next(stream).choices[0].token_ids == [5]
    with fails("INTERNAL", "NON_FINITE_LOGITS"):
        next(stream)
    assert bare.is_idle()


def test_a_request_waits_for_the_first_worker(bare):
    assert not bare.is_healthy()
    call = bare.start(PROMPT, max_tokens=1)
    wait_until(lambda: bare.stats().num_waiting)
    with puppet.join(bare) as worker:
        assert bare.is_healthy()
        worker.answer(5)
        assert call.result().choices[0].token_ids == [5]


def test_a_wedged_worker_is_dropped_and_without_another_the_stream_fails(tiny_llama):
    with scheduler(tiny_llama, step_timeout=1, worker_wait=0.5) as server:
        with fails("UNAVAILABLE", "NO_WORKERS", "0.5 s"):
            server.generate(PROMPT)
        with puppet.join(server) as worker:
            stream = server.stream(PROMPT)
            worker.answer(5)
            next(stream)
            with fails("UNAVAILABLE", "NO_WORKERS"):
                next(stream)
            assert "--step-timeout" in server.process.await_event("worker dropped")["reason"]


@pytest.mark.slow
def test_a_wedged_worker_ends_itself_but_a_long_step_is_no_death(tiny_llama):
    """Under the interpreter, a long prompt's step far outlasts the heartbeat timeout."""
    options = {"backend": "triton", "enforce_eager": True, "num_blocks": 64}
    with (
        scheduler(tiny_llama, step_timeout=4, max_num_batched_tokens=1024) as server,
        server.worker(env=os.environ | {"TRITON_INTERPRET": "1"}, **options) as worker,
    ):
        call = server.start(random_prompt(1000))
        assert "--step-timeout" in server.process.await_event("worker dropped")["reason"]
        assert worker.popen.wait(30) == -signal.SIGALRM
        call.cancel()


@pytest.mark.parametrize("moment", ["loading", "ready"])
def test_children_exit_when_the_launcher_is_killed(tiny_llama, moment, tmp_path):
    cold = warm_starts.COLD if moment == "loading" else {}  # or the moment might be missed
    with run("serve", tiny_llama, env=os.environ | cold | {"TMPDIR": str(tmp_path)}) as launcher:
        if moment == "ready":
            launcher.await_event("ready")
        wait_until(lambda: len(launcher.descendants()) >= 3)
        children = launcher.descendants()
        assert list(tmp_path.iterdir())
        launcher.popen.kill()
        wait_until(lambda: all(map(has_exited, children)), timeout=20)
    assert not list(tmp_path.iterdir())


def test_a_start_removes_only_the_folders_of_servers_that_were_killed_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "octavo-notes").mkdir()
    with private_folder() as living:
        killed = shutil.copytree(living.path, tmp_path / "octavo-killed")  # with no lock
        with private_folder():
            assert Path(living.path).exists() and not killed.exists()
    assert [each.name for each in tmp_path.iterdir()] == ["octavo-notes"]


@pytest.mark.slow
def test_serve_restarts_its_workers_with_back_off_and_shares_the_cores(tiny_llama):
    with serve(tiny_llama, workers=2, threads=None) as server:
        threads = [event["threads"] for event in server.process.events("back end chosen")]
        assert threads == [max(1, int(resources.usable_cores() / 2))] * 2
        survivor, victim = (worker.pid for worker in server.ready_workers())
        for stop in (signal.SIGKILL, signal.SIGSTOP):
            psutil.Process(victim).send_signal(stop)
            assert len(server.choice(PROMPT).token_ids) == 8
            old = {survivor, victim}
            (victim,) = wait_until(lambda old=old: {w.pid for w in server.ready_workers()} - old)
        assert [e["restart_in_seconds"] for e in server.process.events("worker exited")] == [0.5, 1]


def test_a_second_signal_to_serve_ends_open_calls_with_a_reason(tiny_llama):
    with serve(tiny_llama, shutdown_timeout=200) as server:
        worker = psutil.Process(server.ready_workers()[0].pid)
        worker.suspend()  # so that the call stays open
        call = server.start(PROMPT)
        wait_until(lambda: server.stats().num_running)
        server.process.popen.terminate()
        server.process.await_event("shutting down")
        server.process.popen.terminate()
        with fails("UNAVAILABLE", "SHUTTING_DOWN"):
            call.result()


@pytest.mark.timeout(20)
def test_a_child_can_be_ended_after_an_interrupt_while_popen_takes_its_lock():
    def interrupt(_frame, event, function):
        if event == "c_return" and function.__name__ == "acquire":
            raise KeyboardInterrupt

    child = children.Child(["timeit", "while True: pass"])
    sys.setprofile(interrupt)  # Python removes the hook once it has raised
    with child.pipe.socket, pytest.raises(KeyboardInterrupt):
        child.poll()
    assert child.end() == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("how", ["the launcher first", "the scheduler first", "all", "SIGHUP"])
def test_one_signal_to_each_process_lets_calls_finish(tiny_llama, tmp_path, how):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with serve(tiny_llama, env=environment, max_num_seqs=1) as server:
        launcher = server.process.popen
        child, worker = (
            server.frontends()[0].parent(),
            psutil.Process(server.ready_workers()[0].pid),
        )
        calls = [server.start(PROMPT, max_tokens=900) for _ in range(4)]
        wait_until(lambda: server.stats().num_waiting == 3)
        first, *others = {
            "the launcher first": [launcher, child],
            "the scheduler first": [child, launcher],
            "all": [launcher, child, worker, *server.frontends()],
            "SIGHUP": [launcher, launcher],
        }[how]
        number = signal.SIGHUP if how == "SIGHUP" else signal.SIGTERM
        first.send_signal(number)
        server.process.await_event("shutting down")
        for process in others:
            process.send_signal(number)
        assert not all(call.done() for call in calls)
        assert [call.result().usage.completion_tokens for call in calls] == [900] * 4
        assert launcher.wait(30) == 0
    assert not list(tmp_path.glob("octavo-*"))


@pytest.mark.slow
def test_under_nohup_a_hangup_stops_nothing(tiny_llama):
    with serve(tiny_llama, prefix=["nohup"], popen={"stdout": subprocess.DEVNULL}) as server:
        processes = [server.process.popen, *server.process.descendants()]
        for process in processes:
            process.send_signal(signal.SIGHUP)
        for _ in range(2):  # a server that is shutting down might still finish the first
            assert server.generate(PROMPT, max_tokens=900).usage.completion_tokens == 900
        assert not server.process.events("shutting down")
        assert not any(map(has_exited, processes))


def test_an_idle_server_uses_next_to_no_cpu(tiny):
    tiny.generate(PROMPT)
    processes = [tiny.process.popen, *tiny.process.descendants()]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(2)  # the window that is measured
    assert sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.1

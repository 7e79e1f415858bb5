"""Schedulers that restart, stop and share a load."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from octavo_common.protos import admin_pb2
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub
from tests.support import puppet
from tests.support.servers import fails, joined, random_prompt, request, run, scheduler, wait_until

pytestmark = pytest.mark.slow

PROMPT = random_prompt(9)
SERVICE_CONFIG = Path(__file__).parents[2] / "deploy/service_config.json"


def test_a_worker_outlives_schedulers_and_reloads_only_for_another_model(
    tiny_llama, tiny_gpt2, tmp_path
):
    address = f"ipc://{tmp_path}/link"
    with run("worker", scheduler=address, num_blocks=512) as worker:
        worker.await_event("waiting for the scheduler")
        for model, block_size, loads in (
            (tiny_llama, 16, 1),
            (tiny_llama, 8, 1),
            (tiny_gpt2, 8, 2),
        ):
            with scheduler(model, worker_bind=address, block_size=block_size) as server:
                stream = server.stream(PROMPT, max_tokens=1000)
                next(stream)
                assert len(worker.events("model loaded")) == loads
                server.process.popen.kill()
                assert stream.exception().code() == grpc.StatusCode.UNAVAILABLE


def test_sigterm_turns_not_ready_and_finishes_requests_up_to_a_deadline(tiny_llama):
    with scheduler(tiny_llama, shutdown_timeout=3) as server, puppet.connect(server) as worker:
        worker.enrol(server)
        short, endless = server.start(PROMPT, max_tokens=3), server.start([5], max_tokens=1000)
        wait_until(lambda: server.stats().num_running + server.stats().num_waiting == 2)
        server.process.popen.terminate()
        wait_until(lambda: not server.is_healthy())
        assert server.http("/ready")[0] == 503
        with fails("UNAVAILABLE", "SHUTTING_DOWN"):
            server.generate(PROMPT)
        worker.say([5] * 6)
        assert short.result().choices[0].token_ids == [5] * 3
        with fails("UNAVAILABLE", "SHUTTING_DOWN"):
            endless.result()
        assert server.process.popen.wait(30) == 0


def test_the_last_worker_finishes_its_requests_before_it_is_retired(bare):
    with puppet.join(bare) as worker:
        call = bare.start(PROMPT, max_tokens=3)
        worker.answer(5)
        bare.admin.DrainWorker(admin_pb2.DrainWorkerRequest(id=bare.stats().workers[0].id))
        assert bare.stats().workers[0].state == admin_pb2.WORKER_STATE_DRAINING
        worker.say([5, 5])
        assert call.result().choices[0].token_ids == [5] * 3
        assert worker.receive().HasField("retirement")


def test_one_of_two_schedulers_retires_under_load_and_no_call_fails(tiny_llama):
    settings = {"temperature": 1, "seed": 1, "max_tokens": 20}
    with (
        scheduler(tiny_llama) as old,
        scheduler(tiny_llama) as new,
        old.worker(num_blocks=128),
        new.worker(num_blocks=128),
        grpc.insecure_channel(
            f"ipv4:{old.address},{new.address}",
            [("grpc.service_config", SERVICE_CONFIG.read_text())],
        ) as channel,
        ThreadPoolExecutor(8) as pool,
    ):
        api, done = GenerationServiceStub(channel), threading.Event()
        message, expected = request(PROMPT, **settings), new.choice(PROMPT, **settings)

        def call_again_and_again():
            while not done.is_set():
                assert api.Generate(message, timeout=60).choices[0] == expected
                assert joined(api.StreamGenerate(message, timeout=60)) == expected

        def served(server):
            return len(server.process.events("request ended"))

        callers = [pool.submit(call_again_and_again) for _ in range(8)]
        try:
            wait_until(lambda: min(served(old), served(new)) > 20)
            old.process.popen.terminate()
            assert old.process.popen.wait(30) == 0
            so_far = served(new)
            wait_until(lambda: served(new) > so_far + 20)
        finally:
            done.set()
        assert [caller.exception() for caller in callers] == [None] * 8

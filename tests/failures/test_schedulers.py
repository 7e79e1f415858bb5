"""Schedulers that restart, stop and share a load."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from openai import OpenAI

from octavo import Client
from octavo_common.protos import admin_pb2
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub
from tests.support import adapters, haproxy, puppet
from tests.support.load import under_load
from tests.support.servers import (
    fails,
    joined,
    octavo,
    random_prompt,
    request,
    run,
    scheduler,
    wait_until,
)

pytestmark = pytest.mark.slow

PROMPT = random_prompt(9)
DEPLOY = Path(__file__).parents[2] / "deploy"
SERVICE_CONFIG = DEPLOY / "service_config.json"


def test_a_worker_outlives_schedulers_and_reloads_only_for_another_model(
    tiny_llama, tiny_gpt2, tmp_path
):
    address = f"ipc://{tmp_path}/link"
    with run("worker", scheduler=address, num_blocks=512) as worker:
        worker.await_event("waiting for the scheduler")
        cases = (tiny_llama, 16, 1), (tiny_llama, 8, 1), (tiny_gpt2, 8, 2)
        for joins, (model, block_size, loads) in enumerate(cases, 1):
            with scheduler(model, worker_bind=address, block_size=block_size) as server:
                stream = server.stream(PROMPT, max_tokens=1000, n=4)
                next(stream)
                # A thread writes the log, so the token may come before the log's lines.
                wait_until(lambda joins=joins: len(worker.events("serving")) == joins)
                assert len(worker.events("model loaded")) == loads
                server.process.popen.kill()
                with pytest.raises(grpc.RpcError):
                    list(stream)
                assert stream.code() == grpc.StatusCode.UNAVAILABLE


def test_sigterm_turns_not_ready_and_finishes_requests_up_to_a_deadline(tiny_llama):
    with scheduler(tiny_llama, shutdown_timeout=3) as server, puppet.connect(server) as worker:
        worker.enrol(server)
        short, endless = server.start(PROMPT, max_tokens=3), server.start([5], max_tokens=1000)
        wait_until(lambda: server.num_requests() == 2)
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
    ):
        api = GenerationServiceStub(channel)
        message, expected = request(PROMPT, **settings), new.choice(PROMPT, **settings)

        def call():
            assert api.Generate(message, timeout=60).choices[0] == expected
            assert joined(api.StreamGenerate(message, timeout=60)) == expected

        with under_load([call] * 8) as load:
            wait_until(lambda: min(len(s.process.events("request ended")) for s in (old, new)) > 20)
            old.process.popen.terminate()
            assert old.process.popen.wait(30) == 0
            load.await_calls(2)


def test_a_client_that_checks_no_health_moves_on_from_a_scheduler_with_no_worker(tiny_llama, tiny):
    settings = json.loads(SERVICE_CONFIG.read_text())
    del settings["healthCheckConfig"]  # as grpc-js ignores it
    with (
        scheduler(tiny_llama, refuse_without_workers=True) as empty,
        grpc.insecure_channel(
            f"ipv4:{empty.address},{tiny.address}", [("grpc.service_config", json.dumps(settings))]
        ) as channel,
    ):
        labelled = [("x-request-id", "mine")]  # its echo must not stop the retry

        def has_moved_on_twice():
            assert GenerationServiceStub(channel).Generate(request(PROMPT), 20, labelled).choices
            return empty.metric("error_replies_total", reason="no_workers") >= 2

        wait_until(has_moved_on_twice)

        with puppet.join(empty) as worker:  # a request that it has taken still waits for a worker
            call = empty.start(PROMPT, max_tokens=2)
            worker.answer(5)
        with puppet.join(empty) as worker:
            worker.answer_until(call.done, 5)
        assert call.result().choices[0].token_ids == [5, 5]


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
def test_a_rolling_upgrade_behind_haproxy_fails_no_call_and_keeps_an_adapter(tiny_llama, tmp_path):
    addresses = haproxy.free_addresses()
    settings = {"temperature": 1, "seed": 1, "max_tokens": 20, "ignore_eos": True}

    def start(slot, state):
        own = haproxy.ports_of(slot, addresses) | {"state_dir": state}
        server = stack.enter_context(scheduler(tiny_llama, shutdown_delay=3, **own))
        stack.enter_context(server.worker(num_blocks=256))
        return server

    with ExitStack() as stack:
        old = start("BLUE", tmp_path / "0")
        lora = adapters.write(tmp_path / "lora", tiny_llama)
        assert octavo("load-adapter", "legal", lora, "--address", old.address).returncode == 0
        shutil.rmtree(lora)
        expected = old.choice(PROMPT, model="legal", **settings)
        assert expected != old.choice(PROMPT, **settings)
        proxy = stack.enter_context(haproxy.proxy(addresses))
        message = request(PROMPT, model="legal", **settings)
        client = OpenAI(base_url=f"http://{proxy.http_address}/v1", api_key="-", max_retries=0)
        python = stack.enter_context(Client(proxy.address))

        def complete(**more):
            return client.completions.create(
                model="legal", prompt=PROMPT, extra_body=settings, **more
            )

        def over_grpc():
            assert proxy.api.Generate(message, timeout=60).choices[0] == expected
            assert joined(proxy.api.StreamGenerate(message, timeout=60)) == expected

        def over_http():
            assert complete().choices[0].text == expected.text
            assert "".join(c.choices[0].text for c in complete(stream=True)) == expected.text

        def in_python():
            replies = python.stream(PROMPT, model="legal", **settings)
            assert "".join(reply.text for reply in replies) == expected.text

        def upgraded(slot, state):
            subprocess.run(["cp", "-a", old.stats().state_dir, state], check=True)
            new = start(slot, state)
            wait_until(lambda: new.http("/ready")[0] == 200)
            return new

        with under_load([over_grpc, over_http] * 3) as load:
            new = upgraded("GREEN", tmp_path / "1")
            old.process.popen.terminate()  # before the proxy can have seen the new one
            assert old.process.popen.wait(30) == 0
            load.await_calls(2)
        with under_load([in_python] * 6) as load:  # only these clients outlast a kill
            old = new
            upgraded("BLUE", tmp_path / "2")
            old.process.popen.kill()
            load.await_calls(2)

"""Heavy and careless callers get the right result. benchmarks/isolation.py times the others."""

import http.client
import json
import os
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from benchmarks import wide_llama
from benchmarks.relay import Relay
from octavo.connection import open_channel
from tests.support import puppet
from tests.support.openai_api import as_shown
from tests.support.servers import (
    Server,
    fails,
    random_prompt,
    scheduler,
    serve,
    wait_until,
)

COMPLETE = "/v1/completions"


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return wide_llama.write(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def wide(wide_model):
    with serve(wide_model, num_blocks=16384, max_unread_output="1MiB") as server:
        yield server


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def test_a_bias_for_every_token_of_128_choices(wide):
    bias = dict.fromkeys(range(49152), -100) | {700: 100}
    reply = wide.generate([5], n=128, temperature=1, logit_bias=bias)
    assert [choice.token_ids for choice in reply.choices] == [[700] * 8] * 128
    status, _, text = wide.post(COMPLETE, {"prompt": [[5], [6]], "logit_bias": bias})
    assert (status, len({choice["text"] for choice in json.loads(text)["choices"]})) == (200, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_built_in_pieces_has_every_logprob_in_its_place(wide, stream):
    prompt, shared = random_prompt(400, vocab_size=49152), {"n": 5, "max_tokens": 70, "seed": 1}
    ours = wide.generate(
        prompt, temperature=1, logprobs=True, prompt_logprobs=True, top_logprobs=20, **shared
    )
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "ignore_eos": True, "stream": stream}
    text = wide.post(COMPLETE, body | shared)[2]
    replies = [event.removeprefix("data: ") for event in text.split("\n\n")[:-2]] or [text]
    choices = [choice for reply in map(json.loads, replies) for choice in reply["choices"]]
    for index, expected in enumerate(ours.choices):
        lists = [choice["logprobs"] for choice in choices if choice["index"] == index]
        got = {name: [item for each in lists for item in each[name]] for name in lists[0]}
        entries = [*ours.prompt_logprobs, *expected.logprobs]
        assert got["tokens"] == list(map(as_shown, entries))
        assert got["token_logprobs"] == [None, *(entry.logprob for entry in entries[1:])]
        assert [max(top.values()) for top in got["top_logprobs"][1:]] == [
            entry.top[0].logprob for entry in entries[1:]
        ]
        assert got["text_offset"] == sorted(got["text_offset"]) and len(got["text_offset"]) == 470


def test_a_body_of_very_many_values_is_refused_or_served_like_any_other(wide):
    unknown = {"prompt": "one"} | dict.fromkeys(map(str, range(600_000)), 0)
    status, _, text = wide.post(COMPLETE, json.dumps(unknown, separators=(",", ":")).encode())
    assert (status, json.loads(text)["error"]["code"]) == (400, "UNKNOWN_FIELD")
    prompts = [random_prompt(1000, seed) for seed in range(160)]
    status, _, text = wide.post(COMPLETE, {"prompt": prompts, "max_tokens": 1})
    assert (status, json.loads(text)["usage"]["prompt_tokens"]) == (200, 160_000)


def test_a_body_in_one_byte_chunks(wide):
    body = json.dumps({"prompt": "one", "max_tokens": 1, "user": "x" * 30_000}).encode()
    with connect(wide.http_address) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n")
        connection.sendall(b"Transfer-Encoding: chunked\r\n\r\n")
        connection.sendall(b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.slow
def test_a_reader_that_never_reads_is_ended_and_told_why(wide):
    settings = {"n": 8, "max_tokens": 30_000, "top_logprobs": 20}
    body = {"prompt": [5], "stream": True, "ignore_eos": True, "logprobs": 20, "n": 8}
    stream = wide.stream([5], logprobs=True, **settings)
    with closing(wide.begin_post(COMPLETE, body | {"max_tokens": 30_000})) as connection:
        wait_until(lambda: wide.stats().num_running == 2)
        wait_until(wide.is_idle, timeout=120)
        last_event = connection.getresponse().read().decode().split("\n\n")[-2]
    assert json.loads(last_event.removeprefix("data: "))["error"]["code"] == "SLOW_READER"
    with fails("RESOURCE_EXHAUSTED", "SLOW_READER", "--max-unread-output"):
        list(stream)


@pytest.mark.slow
def test_a_caller_that_stops_reading_a_large_whole_reply_is_cut_off(wide):
    body = {"prompt": random_prompt(400), "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    with closing(wide.begin_post(COMPLETE, body)) as connection:
        reply = connection.getresponse()
        wait_until(lambda: wide.process.events("reply abandoned"))
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reply.read()


@pytest.mark.slow
def test_a_long_prompt_with_128_choices_and_a_large_bias_over_a_slow_link(wide_model):
    """The bias alone takes longer to arrive than a heartbeat may."""
    with (
        scheduler(wide_model, max_num_batched_tokens=4096) as server,
        Relay(server.worker_address, bytes_per_second=100_000) as relay,
        server.worker(scheduler=relay.address, num_blocks=2048),
    ):
        bias = dict.fromkeys(range(49152), 0.5)
        reply = server.generate(random_prompt(20_000), n=128, max_tokens=4, logit_bias=bias)
        assert reply.usage.completion_tokens == 4 * 128
        assert not server.process.events("worker dropped")


@pytest.mark.slow
def test_silent_connections_beyond_the_limit_of_open_files(tiny_llama):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 512))

    with scheduler(tiny_llama, popen={"preexec_fn": limit_files}) as server, ExitStack() as stack:
        assert server.frontends()[0].rlimit(psutil.RLIMIT_NOFILE) == (512, 512)
        partial = stack.enter_context(connect(server.http_address))
        partial.sendall(b"GET /v1/mod")
        no_body = stack.enter_context(connect(server.http_address))
        no_body.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        addresses = [server.address] * 400 + [server.http_address] * 550
        silent = [stack.enter_context(connect(address)) for address in addresses]
        assert server.http("/health")[0] == 200
        for connection in (partial, no_body, *silent):
            with suppress(ConnectionResetError):
                while connection.recv(4096):  # gRPC speaks first
                    pass
        server.use_channel(stack.enter_context(open_channel(server.address)))
        assert server.stats().num_waiting == 0
        assert "Traceback" not in server.process.output()


@pytest.mark.parametrize("pipe", ["full", "closed"])
@pytest.mark.slow
def test_a_log_that_cannot_be_written_is_dropped_and_counted(tiny_llama, pipe):
    command = [
        sys.executable,
        "-m",
        "octavo",
        "scheduler",
        tiny_llama,
        "--worker-bind=tcp://127.0.0.1:*",
    ]
    ports = {"OCTAVO_GRPC_PORT": "0", "OCTAVO_HTTP_PORT": "0"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | ports) as process:
        try:
            listening = next(json.loads(line) for line in process.stderr if b"listening" in line)
            if pipe == "closed":
                process.stderr.close()
            server = Server(None, listening=listening)
            with server.channel, puppet.join(server) as worker:
                label = "🙂" * 256  # 3 kB in the log
                calls = [server.start([5], max_tokens=1, correlation_id=label) for _ in range(500)]
                worker.answer_until(lambda: all(call.done() for call in calls), 5)
                assert all(call.result().choices for call in calls)
                assert server.http("/ready")[0] == 200
                assert server.metric("log_lines_dropped_total") > 100
        finally:
            process.terminate()
        assert process.wait(30) == 0

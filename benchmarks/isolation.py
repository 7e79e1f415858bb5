"""How long a bystander waits while another caller sends a heavy or careless input.

A bystander in its own process reads a gRPC stream, and asks for /health every 20 ms. The model is
a tiny one with a full vocabulary, so that the waits are the server's and not the model's.
All traffic stays on loopback.
"""

import argparse
import http.client
import json
import multiprocessing
import random
import resource
import selectors
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import grpc

from benchmarks import baseline, processes, simulated_workers
from benchmarks.relay import Relay
from octavo.connection import open_channel
from octavo_common.protos import admin_pb2, admin_pb2_grpc
from octavo_common.protos import generation_pb2 as pb
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub

VOCAB_SIZE = 49152
MAX_LEN = 131072
GIVE_UP_SECONDS = 15  # a wait that is reported as this long may have been longer


def request(prompt: list[int], max_tokens: int, sampling: dict | None = None, **fields: object):
    stopping = {"max_tokens": max_tokens, "ignore_eos": True, "stop": fields.pop("stop", [])}
    return pb.GenerateRequest(
        token_ids={"ids": prompt}, stopping=stopping, sampling=sampling, **fields
    )


def tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


class Target:
    """A server under test, and the ways to call it."""

    def __init__(self, process: processes.Process, stack: ExitStack) -> None:
        self.process = process
        self.stack = stack  # holds what must stay open until the bystander has stopped
        self.addresses = process.events("listening")[0]
        self.channel = stack.enter_context(open_channel(self.addresses["grpc"]))
        self.api = GenerationServiceStub(self.channel)

    def connect(self, port: str = "http") -> socket.socket:
        host, number = self.addresses[port].split(":")
        return self.stack.enter_context(socket.create_connection((host, int(number)), timeout=60))

    def post(self, body: bytes) -> int:
        with closing(http.client.HTTPConnection(self.addresses["http"], timeout=120)) as connection:
            connection.request("POST", "/v1/completions", body)
            reply = connection.getresponse()
            reply.read()
            return reply.status

    def start(self, message: pb.GenerateRequest) -> None:
        self.stack.callback(self.api.Generate.future(message).cancel)

    def await_waiting(self, count: int) -> None:
        admin = admin_pb2_grpc.AdminServiceStub(self.channel)
        deadline = time.monotonic() + 60
        while admin.GetStats(admin_pb2.GetStatsRequest(), timeout=60).num_waiting < count:
            assert time.monotonic() < deadline, "the requests never came to wait"
            time.sleep(0.1)


# The inputs. Each one's docstring is its name in the report.


def bias(target: Target) -> None:
    """A logit_bias for all 49,152 tokens, n = 128"""
    sampling = {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), 0.5)}
    target.api.Generate(request([5], 8, sampling, n=128))


def stops(target: Target) -> None:
    """64 stop strings of 1,024 characters that nearly match, n = 16"""
    (dashes,) = target.api.Tokenize(pb.TokenizeRequest(prompt="-" * 64)).token_ids
    strings = [*(f"-x{index:1022}" for index in range(63)), "-" * 1023 + "y"]
    target.api.Generate(request([5], 60, {"logit_bias": {dashes: 100}}, n=16, stop=strings))


def echo(target: Target) -> None:
    """echo with 20 logprobs, n = 128, a prompt of 400 tokens"""
    body = {"prompt": tokens(400), "echo": True, "logprobs": 20, "n": 128}
    assert target.post(json.dumps(body).encode()) == 200


def unknown_keys(target: Target) -> None:
    """A body of 700,000 unknown keys"""
    body = {"prompt": "one"} | {f"{index:x}": 0 for index in range(700_000)}
    assert target.post(json.dumps(body, separators=(",", ":")).encode()) == 400


def chunks(target: Target) -> None:
    """A body in 200,000 chunks of one byte"""
    body = json.dumps({"prompt": "one", "user": "x" * 200_000}).encode()
    connection = target.connect()
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
        + b"".join(b"1\r\n%c\r\n" % byte for byte in body)
        + b"0\r\n\r\n"
    )
    assert connection.recv(12) == b"HTTP/1.1 200"


def penalty(target: Target) -> None:
    """A repetition penalty on 256 sequences of 2,000 tokens"""
    messages = [request(tokens(2000), 40, {"repetition_penalty": 1.2}, n=128) for _ in range(2)]
    for call in [target.api.Generate.future(message) for message in messages]:
        call.result()


def grammars(target: Target) -> None:
    """A schema of 5,000 optional properties, and a regex that would take 10 GB to compile"""
    schema = {"properties": {f"p{index}": {"type": "string"} for index in range(5000)}}
    constraints = [{"json_schema": json.dumps(schema)}, {"regex": "a?" * 100_000}]
    for call in [target.api.Generate.future(request([5], 8, constraint=c)) for c in constraints]:
        assert call.exception().code() == grpc.StatusCode.INVALID_ARGUMENT


def no_reader(target: Target) -> None:
    """A reader that never reads, n = 128 with 20 logprobs"""
    message = request([5], 2000, n=128, logprobs=True, top_logprobs=20)
    target.stack.callback(target.api.StreamGenerate(message).cancel)
    time.sleep(20)


def silent(target: Target) -> None:
    """1,100 silent connections to each port, under a hard limit of 1,024 files"""
    with suppress(TimeoutError):
        for port in ("http", "grpc"):
            for _ in range(1100):
                target.connect(port)
    time.sleep(12)


def streams(target: Target) -> None:
    """3,000 HTTP streams at once"""
    body = json.dumps({"prompt": "one", "stream": True, "max_tokens": 32}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d"
    with selectors.DefaultSelector() as selector:
        for _ in range(3000):
            connection = target.connect()
            connection.sendall(head % len(body) + b"\r\n\r\n" + body)
            selector.register(connection, selectors.EVENT_READ, bytearray())
        while selector.get_map():
            ready = selector.select(60)
            assert ready, "the streams have stalled"
            for key, _ in ready:
                key.data.extend(data := key.fileobj.recv(1 << 16))
                if not data:
                    assert b"[DONE]" in key.data, key.data
                    selector.unregister(key.fileobj)


def full_log(target: Target) -> None:
    """The log's pipe is full"""
    target.process.stop_reading_log()
    with suppress(grpc.RpcError):
        for _ in range(600):
            target.api.Generate(request([5], 1, correlation_id="🙂" * 256), timeout=GIVE_UP_SECONDS)


def long_queue(target: Target) -> None:
    """4,000 waiting requests that a worker with free slots will not take"""
    for _ in range(4000):
        target.start(request([5], 8000, n=8))
    target.await_waiting(3900)
    time.sleep(3)


def long_prompt(target: Target) -> None:
    """A prompt of 128,000 tokens that waits for blocks"""
    prefix = tokens(100_000)
    running = target.api.StreamGenerate(request(prefix + tokens(20_000), 4000))
    target.stack.callback(running.cancel)
    next(running)
    target.start(request(prefix + tokens(28_000), 1))
    target.await_waiting(1)
    time.sleep(3)


def slow_link(target: Target) -> None:
    """A prompt of 20,000 tokens, n = 128, over a link of 1 Mbit/s to the worker"""
    with suppress(grpc.RpcError):  # the bystander's wait shows a failure
        target.api.Generate(request(tokens(20_000), 16, n=128), timeout=2 * GIVE_UP_SECONDS)


INPUTS = [bias, stops, echo, unknown_keys, chunks, penalty, no_reader, silent, streams, full_log]
INPUTS += [long_queue, long_prompt, slow_link, grammars]


@contextmanager
def server_for(send: Callable, model: Path, python: Path | None) -> Iterator[Target]:
    """Inputs that depend on the sizes of the workers' caches get simulated workers."""
    options = {"max_num_batched_tokens": 512, "worker_bind": "tcp://127.0.0.1:*"}
    if max_num_seqs := {long_queue: 32, penalty: 257}.get(send):
        options["max_num_seqs"] = max_num_seqs
    with ExitStack() as stack:
        process = stack.enter_context(
            processes.octavo(
                "scheduler", model, python=python, max_files=1024 * (send is silent), **options
            )
        )
        address = process.events("listening")[0]["workers"]
        sizes = {long_queue: [8192, 1024], long_prompt: [8400]}.get(send)
        for num_blocks in sizes or ():
            stack.enter_context(simulated_workers.workers(address, 1, 0.005, num_blocks, python))
        if send is slow_link:
            address = stack.enter_context(Relay(address, bytes_per_second=125_000)).address
        if not sizes:
            settings = {"scheduler": address, "threads": 1, "num_blocks": 65536}
            stack.enter_context(processes.octavo("worker", python=python, **settings))
        process.events("worker joined", len(sizes or [None]))
        yield Target(process, stack)


def bystander(addresses: dict, max_tokens: int, started, done, results) -> None:
    """Puts the longest gap in its stream, and the longest wait for /health, in `results`."""
    heard = []

    def read() -> None:
        with suppress(grpc.RpcError):
            for _ in stream:
                heard.append(time.monotonic())
                started.set()

    with open_channel(addresses["grpc"]) as channel:
        message = request([5], max_tokens, {"temperature": 0})
        stream = GenerationServiceStub(channel).StreamGenerate(message)
        threading.Thread(target=read, daemon=True).start()
        started.wait()
        longest = 0.0
        while not done.wait(0.02):
            start = time.monotonic()
            connection = http.client.HTTPConnection(addresses["http"], timeout=GIVE_UP_SECONDS)
            try:
                connection.request("GET", "/health")
                is_healthy = connection.getresponse().status == 200
            except OSError:
                is_healthy = False
            connection.close()
            longest = max(longest, time.monotonic() - start if is_healthy else GIVE_UP_SECONDS)
        times = [*heard, time.monotonic()]
        results.put((max(b - a for a, b in pairwise(times)), longest))


def measure(send: Callable, model: Path, python: Path | None = None) -> str:
    spawn = multiprocessing.get_context("spawn")
    started = spawn.Event()
    done = spawn.Event()
    results = spawn.Queue()
    max_tokens = {long_queue: 16_000, long_prompt: 8000}.get(send, MAX_LEN - 1)
    with server_for(send, model, python) as target:
        arguments = (target.addresses, max_tokens, started, done, results)
        watcher = spawn.Process(target=bystander, args=arguments, daemon=True)
        watcher.start()
        assert started.wait(60), "the bystander's stream never began"
        start = time.monotonic()
        send(target)
        seconds = time.monotonic() - start
        time.sleep(0.3)  # for what the input has left behind
        done.set()
        stream_gap, health_wait = results.get(timeout=60)
        watcher.join()
    return (
        f"stream {stream_gap:.2f} s, /health {health_wait:.2f} s (the input took {seconds:.1f} s)"
    )


def main() -> None:
    from benchmarks import wide_llama  # here, so that the bystander need not import torch

    by_name = {send.__name__: send for send in INPUTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--against", metavar="COMMIT", help="time that commit too, in turn")
    options = parser.parse_args()
    other = options.against and baseline.python_of(options.against)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 16384), hard_limit))
    with tempfile.TemporaryDirectory() as folder:
        model = wide_llama.write(Path(folder), MAX_LEN)
        for send in map(by_name.get, options.inputs):
            print(f"{send.__doc__}\n  {measure(send, model)}", flush=True)
            if other:
                print(f"  {options.against}: {measure(send, model, other)}", flush=True)


if __name__ == "__main__":
    main()

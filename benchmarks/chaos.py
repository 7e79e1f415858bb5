"""Kills, stops and drains workers, kills front ends and grammars, and checks answers and blocks.

All traffic stays on loopback, and it ends only the processes that it started.
"""

import argparse
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path

import grpc
import psutil

from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub
from tests.support import chat_models, checkpoints, servers

CALLERS = 8
WORKERS = 2
FRONTENDS = 2
WORKER_OPTIONS = {"num_blocks": 72, "threads": 1}  # small, so that requests are preempted too
BAD_SETTINGS = [{"temperature": float("nan")}, {"max_tokens": 10**6}, {"stop_token_ids": [-1]}]
BAD_SETTINGS += [{"constraint": {"json_schema": '{"$ref": "#"}'}}]
ACTIONS = ["kill", "front end kill", "drain", "kill", "stop", "grammar kill"]
MOST_GROWTH_MB = 10


def catalogue(rng: random.Random) -> list:
    """Requests of every kind, many with a common prefix, and some with schemas or tools."""
    prefix = servers.random_prompt(40)
    requests = []
    for index in range(40):
        prompt = prefix * rng.randrange(2) + servers.random_prompt(rng.randint(1, 60), seed=index)
        settings = {"max_tokens": rng.randint(1, 150), "logprobs": True}
        if index % 8 == 0:
            requests.append(servers.beam_request(prompt, 3, **settings))
        else:
            settings |= {"n": rng.choice([1, 1, 3]), "repetition_penalty": rng.choice([1, 1.2])}
            settings["stop"] = rng.choice([[], ["w1", "one"]])
            requests.append(servers.request(prompt, temperature=1, seed=index, **settings))
    return requests + chat_models.constrained_requests(16, max_tokens=120)


def call_once(api: GenerationServiceStub, kind: str, expected: list, rng: random.Random) -> int:
    """Returns the number of tokens that it has checked."""
    request, choices = rng.choice(expected)
    if kind == "refused":
        try:
            api.Generate(servers.request([5], **rng.choice(BAD_SETTINGS)), timeout=240)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                return 0
            raise
        raise AssertionError("a bad request was answered")
    stream = api.StreamGenerate(request, timeout=240)
    if kind == "cancelled":
        if rng.randrange(2):
            next(stream)
        stream.cancel()
        return 0
    messages = list(stream)
    assert [servers.joined(messages, index) for index in range(len(choices))] == choices
    return messages[-1].usage.completion_tokens


def call_until(done: threading.Event, server, expected: list, seed: int) -> Counter:
    rng = random.Random(seed)
    counts = Counter()
    with server.own_connection() as channel:
        while not done.is_set():
            kind = rng.choices(["checked", "cancelled", "refused"], [8, 2, 1])[0]
            try:
                counts["tokens"] += call_once(GenerationServiceStub(channel), kind, expected, rng)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise
                kind = "cut off"
                grpc.channel_ready_future(channel).result(60)
            counts[kind] += 1
    return counts


def disturb(server, workers: list, action: str, rng: random.Random) -> None:
    """Does one thing to one process, and returns once the fleet is whole again."""
    if action == "front end kill":
        server.kill_frontend(rng.choice(server.children("frontend")))
        server.use_channel(server.own_connection())
        return
    if action == "grammar kill":
        with suppress(psutil.NoSuchProcess):  # the fork server starts again for a new grammar
            server.api.Generate(servers.request([5], constraint={"regex": str(rng.random())}))
            rng.choice(server.children("grammar")).kill()
        return
    index = rng.randrange(len(workers))
    stack, process = workers[index]
    if action == "stop":
        process.popen.suspend()
        servers.wait_until(lambda: len(server.ready_workers()) < len(workers))
        process.popen.resume()
        servers.wait_until(lambda: len(server.ready_workers()) == len(workers))
        return
    if action == "kill":
        process.popen.kill()
    else:
        process.popen.terminate()
        assert process.popen.wait(60) == 0
    stack.close()
    workers[index] = start_worker(server)


def start_worker(server) -> tuple:
    stack = ExitStack()
    return stack, stack.enter_context(server.worker(**WORKER_OPTIONS))


def run(model: Path | str, seconds: float, seed: int) -> Counter:
    """Raises if anything is wrong. Gives counts of what happened."""
    rng = random.Random(seed)
    counts = Counter()
    memory = []
    workers = []
    with (
        servers.scheduler(model, preemption_mode="swap", api_server_count=FRONTENDS) as server,
        ExitStack() as cleanup,
    ):
        cleanup.callback(lambda: [stack.close() for stack, _ in workers])
        workers.extend(start_worker(server) for _ in range(WORKERS))
        expected = [(each, list(server.api.Generate(each).choices)) for each in catalogue(rng)]
        done = threading.Event()
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(CALLERS) as pool:
            callers = [
                pool.submit(call_until, done, server, expected, seed + i) for i in range(CALLERS)
            ]
            try:
                for action in chain(ACTIONS[:2], iter(lambda: rng.choice(ACTIONS), None)):
                    disturb(server, workers, action, rng)
                    counts[action] += 1
                    memory.append(server.process.popen.memory_info().rss / 1e6)
                    is_over = time.monotonic() > deadline and len(memory) > 1
                    if is_over or any(each.done() for each in callers):
                        break
            finally:
                done.set()
        counts += sum((caller.result() for caller in callers), Counter())
        servers.wait_until(server.is_idle)  # no block is leaked
        stats = server.stats()
    # A caller has one call open, and may start one more before it sees the connection close.
    assert counts["cut off"] <= 2 * CALLERS * counts["front end kill"], counts
    counts.update(migrations=stats.num_migrations, preemptions=stats.num_preemptions)
    warm = memory[len(memory) // 4]
    print(
        f"scheduler memory: {warm:.0f} MB a quarter of the way in, {memory[-1]:.0f} MB at the end"
    )
    counts["memory_growth_mb"] = round(memory[-1] - warm)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = run(checkpoints.write_llama(Path(folder)), options.seconds, options.seed)
    print(dict(counts))
    if counts["memory_growth_mb"] > MOST_GROWTH_MB:
        raise SystemExit("the scheduler's memory grew")


if __name__ == "__main__":
    main()

"""Kills, stops, drains and replaces workers under load, and checks every answer and every block.

All traffic stays on loopback, and it ends only the processes that it started.
"""

import argparse
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc

from tests.support import checkpoints, servers

CALLERS = 8
WORKERS = 2
WORKER_OPTIONS = {"num_blocks": 48, "threads": 1}  # small, so that requests are preempted too
BAD_SETTINGS = [{"temperature": float("nan")}, {"max_tokens": 10**6}, {"stop_token_ids": [-1]}]
MOST_GROWTH_MB = 10


def catalogue(rng: random.Random) -> list:
    """Requests of every kind, many with a common prefix."""
    prefix, requests = servers.random_prompt(40), []
    for index in range(40):
        prompt = prefix * rng.randrange(2) + servers.random_prompt(rng.randint(1, 60), seed=index)
        settings = {"max_tokens": rng.randint(1, 150), "logprobs": True}
        if index % 8 == 0:
            requests.append(servers.beam_request(prompt, 3, **settings))
        else:
            settings |= {"n": rng.choice([1, 1, 3]), "repetition_penalty": rng.choice([1, 1.2])}
            requests.append(servers.request(prompt, temperature=1, seed=index, **settings))
    return requests


def call_until(done: threading.Event, server, expected: list, seed: int) -> Counter:
    rng, counts = random.Random(seed), Counter()
    while not done.is_set():
        request, choices = rng.choice(expected)
        kind = rng.choices(["checked", "cancelled", "refused"], [8, 2, 1])[0]
        if kind == "refused":
            refusal = server.start([5], **rng.choice(BAD_SETTINGS)).exception()
            assert refusal.code() == grpc.StatusCode.INVALID_ARGUMENT
        elif kind == "cancelled":
            stream = server.api.StreamGenerate(request, timeout=240)
            if rng.randrange(2):
                next(stream)
            stream.cancel()
        else:
            messages = list(server.api.StreamGenerate(request, timeout=240))
            assert [servers.joined(messages, index) for index in range(len(choices))] == choices
            counts["tokens"] += messages[-1].usage.completion_tokens
        counts[kind] += 1
    return counts


def disturb(server, workers: list, rng: random.Random) -> str:
    """Does one thing to one worker, and returns once the fleet is whole again."""
    index, action = rng.randrange(len(workers)), rng.choice(["kill", "kill", "drain", "stop"])
    stack, process = workers[index]
    if action == "stop":
        process.popen.suspend()
        servers.wait_until(lambda: len(server.ready_workers()) < len(workers))
        process.popen.resume()
        servers.wait_until(lambda: len(server.ready_workers()) == len(workers))
        return action
    if action == "kill":
        process.popen.kill()
    else:
        process.popen.terminate()
        assert process.popen.wait(60) == 0
    stack.close()
    workers[index] = start_worker(server)
    return action


def start_worker(server) -> tuple:
    stack = ExitStack()
    return stack, stack.enter_context(server.worker(**WORKER_OPTIONS))


def run(model: Path | str, seconds: float, seed: int) -> Counter:
    """Raises if anything is wrong. Gives counts of what happened."""
    rng, counts, memory, workers = random.Random(seed), Counter(), [], []
    with servers.scheduler(model, preemption_mode="swap") as server, ExitStack() as cleanup:
        cleanup.callback(lambda: [stack.close() for stack, _ in workers])
        workers.extend(start_worker(server) for _ in range(WORKERS))
        expected = [(each, list(server.api.Generate(each).choices)) for each in catalogue(rng)]
        done, deadline = threading.Event(), time.monotonic() + seconds
        with ThreadPoolExecutor(CALLERS) as pool:
            callers = [
                pool.submit(call_until, done, server, expected, seed + i) for i in range(CALLERS)
            ]
            try:
                while time.monotonic() < deadline and not any(each.done() for each in callers):
                    counts[disturb(server, workers, rng)] += 1
                    memory.append(server.process.popen.memory_info().rss / 1e6)
            finally:
                done.set()
        counts += sum((caller.result() for caller in callers), Counter())
        servers.wait_until(server.is_idle)  # no block is leaked
        stats = server.stats()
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

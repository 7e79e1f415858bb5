"""Kills, stops and drains every kind of process under the Python clients, and checks each answer.

All traffic stays on loopback, and it ends only the processes that it started.
"""

import random
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import chain, repeat
from pathlib import Path

import psutil

from octavo import Client
from octavo_common.protos.admin_pb2 import LoadAdapterRequest
from tests.chaos.callers import ADAPTERS, Caller, answer_of, catalogue
from tests.support import adapters, chat_models, servers

CALLERS = 8
WORKERS = 2
FRONTENDS = 2
WORKER_OPTIONS = {"num_blocks": 72, "threads": 1}  # small, so that requests are preempted too
ACTIONS = ["kill", "front end kill", "drain", "kill", "stop", "grammar kill"]
SCHEDULER_KILL = "scheduler kill"
RESTART_SECONDS = 8  # about; only to share out the time


class Fleet:
    """A scheduler that comes back at the same addresses with the same state, and its workers."""

    def __init__(self, model: Path, state_dir: Path) -> None:
        self._model = model
        self._options = {"preemption_mode": "swap", "api_server_count": FRONTENDS}
        self._options |= {"grpc_port": servers.free_port(), "state_dir": state_dir}
        self._options["worker_bind"] = f"tcp://127.0.0.1:{servers.free_port()}"
        self._scheduler = ExitStack()
        self.workers: list[tuple[ExitStack, servers.Process]] = []
        self.counts = Counter()  # of the schedulers that have been killed

    def start_scheduler(self) -> None:
        self.server = self._scheduler.enter_context(servers.scheduler(self._model, **self._options))

    def start_worker(self) -> None:
        stack = ExitStack()
        self.workers.append((stack, stack.enter_context(self.server.worker(**WORKER_OPTIONS))))

    def count(self) -> None:
        stats = self.server.stats()
        self.counts.update(migrations=stats.num_migrations, preemptions=stats.num_preemptions)

    def kill_scheduler(self) -> None:
        servers.wait_until(lambda: self.server.stats().num_running >= CALLERS // 2)
        self.count()
        self.server.process.popen.kill()
        self._scheduler.close()
        self.start_scheduler()
        self.await_workers()

    def await_workers(self) -> None:
        servers.wait_until(lambda: len(self.server.ready_workers()) == len(self.workers))

    def close(self) -> None:
        for stack, _ in self.workers:
            stack.close()
        self._scheduler.close()


def disturb(fleet: Fleet, action: str, rng: random.Random) -> None:
    """Does one thing to one process, and returns once the fleet is whole again."""
    server, workers = fleet.server, fleet.workers
    if action == SCHEDULER_KILL:
        fleet.kill_scheduler()
        return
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
        fleet.await_workers()
        return
    if action == "kill":
        process.popen.kill()
    else:
        process.popen.terminate()
        assert process.popen.wait(60) == 0
    stack.close()
    del workers[index]
    fleet.start_worker()


def actions_for(seconds: float, rng: random.Random) -> Iterator[str]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield rng.choice(ACTIONS)


def run(folder: Path, seconds: float, num_kills: int, seed: int) -> Counter:
    """Raises if anything is wrong. Gives counts of what happened.

    One scheduler lives through the first half, which shows whether its memory grows.
    """
    rng, done, memory = random.Random(seed), threading.Event(), []
    model = chat_models.write(folder / "model", "qwen")
    with closing(Fleet(model, folder / "state")) as fleet, ThreadPoolExecutor(CALLERS) as pool:
        fleet.start_scheduler()
        for _ in range(WORKERS):
            fleet.start_worker()
        for number, name in enumerate(ADAPTERS):
            path = adapters.write(folder / name, model, seed=number)
            fleet.server.admin.LoadAdapter(LoadAdapterRequest(name=name, path=str(path)))
            shutil.rmtree(path)
        with Client(address := fleet.server.address) as client:
            expected = [(c, answer_of([c.send(client, stream=False)])) for c in catalogue(rng)]
        callers = [Caller(address, expected, done, random.Random(seed + i)) for i in range(CALLERS)]
        runs = [pool.submit(c.run_async if i % 4 == 3 else c.run) for i, c in enumerate(callers)]
        rounds = (
            chain([SCHEDULER_KILL], actions_for(each, rng))
            for each in repeat(max(0, seconds / 2 / num_kills - RESTART_SECONDS), num_kills)
        )
        try:
            for action in chain(ACTIONS[:2], actions_for(seconds / 2, rng), *rounds):
                disturb(fleet, action, rng)
                fleet.counts[action] += 1
                if not fleet.counts[SCHEDULER_KILL]:
                    memory.append(fleet.server.process.popen.memory_info().rss / 1e6)
                if any(each.done() for each in runs):
                    break
        finally:
            done.set()
        for each in runs:
            each.result()
        servers.wait_until(fleet.server.is_idle)  # no block is leaked
        fleet.count()
    counts = sum((caller.counts for caller in callers), fleet.counts)
    counts["memory_growth_mb"] = round(memory[-1] - memory[len(memory) // 4])
    counts["longest_pause_seconds"] = round(max(caller.longest_pause for caller in callers), 1)
    return counts

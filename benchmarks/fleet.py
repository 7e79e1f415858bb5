"""How throughput scales with the number of workers, and what it costs the scheduler and front ends.

A real scheduler and its front ends serve streaming calls. The workers are simulated.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import aiohttp
import grpc

from benchmarks import baseline, processes, simulated_workers
from octavo.connection import bearer
from octavo_common.protos import generation_pb2 as pb
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub

MAX_NUM_SEQS = 32
STEP_MS = 20
PROMPT_TOKENS = 100
ANSWER_TOKENS = (200, 600)
CALLERS_FOR_EACH_SLOT = 1.25  # so that some requests always wait
BLOCKS_FOR_EACH_SLOT = 128  # so that no request is preempted
CHANNELS = 8
WARM_UP_SECONDS = 6
WORDS = ["red", "blue", "river", "town", "one", "two", "old", "new"]  # of one token each


class Callers(ABC):
    """Callers that each start a new stream as soon as their last one has ended."""

    def __init__(self, addresses: dict, prompt_tokens: int, keys: Sequence[str | None]) -> None:
        self._addresses = addresses
        self._prompt_tokens = prompt_tokens
        self._keys = keys
        self._rng = random.Random(0)
        self.num_messages = 0

    async def call_repeatedly(self, caller: int) -> None:
        max_tokens = self._rng.randint(1, ANSWER_TOKENS[1])  # so that they end at different times
        while True:
            await self._stream(caller, max_tokens, bearer(self._rng.choice(self._keys)))
            max_tokens = self._rng.randint(*ANSWER_TOKENS)

    def _prompt_ids(self) -> list[int]:
        return self._rng.choices(range(1000, 30000), k=self._prompt_tokens)

    @abstractmethod
    async def _stream(self, caller: int, max_tokens: int, headers: tuple) -> None: ...

    @abstractmethod
    async def num_tokens(self) -> float: ...

    @abstractmethod
    async def close(self) -> None: ...


class GrpcCallers(Callers):
    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        # Channels to one address share a connection, and so a front end, without this option.
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        address = self._addresses["grpc"]
        self._channels = [
            grpc.aio.insecure_channel(address, own_connection) for _ in range(CHANNELS)
        ]
        self._services = list(map(GenerationServiceStub, self._channels))
        self._num_tokens = 0

    async def _stream(self, caller: int, max_tokens: int, headers: tuple) -> None:
        request = pb.GenerateRequest(
            token_ids={"ids": self._prompt_ids()},
            sampling={"temperature": 0.8},
            stopping={"max_tokens": max_tokens, "ignore_eos": True},
        )
        service = self._services[caller % CHANNELS]
        async for message in service.StreamGenerate(request, metadata=headers):
            self.num_messages += 1
            self._num_tokens += len(message.choices[0].token_ids)
        assert message.usage.completion_tokens == max_tokens

    async def num_tokens(self) -> float:
        return self._num_tokens

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()


class CompletionCallers(Callers):
    """A chunk does not say how many tokens it has, so the count comes from /metrics."""

    route = "/v1/completions"

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self._http = aiohttp.ClientSession(
            f"http://{self._addresses['http']}",
            connector=aiohttp.TCPConnector(limit=0),
            raise_for_status=True,
        )

    def _input(self) -> dict:
        return {"prompt": self._prompt_ids()}

    async def _stream(self, caller: int, max_tokens: int, headers: tuple) -> None:
        body = self._input() | {"max_tokens": max_tokens, "ignore_eos": True}
        body |= {"temperature": 0.8, "stream": True}
        async with self._http.post(self.route, json=body, headers=headers) as reply:
            async for data in reply.content.iter_any():
                self.num_messages += data.count(b'"choices":')
        assert data.endswith(b"[DONE]\n\n"), data

    async def num_tokens(self) -> float:
        async with self._http.get("/metrics") as reply:
            return float(re.search(r":generation_tokens_total{.*} (\S+)", await reply.text())[1])

    async def close(self) -> None:
        await self._http.close()


class ChatCallers(CompletionCallers):
    route = "/v1/chat/completions"

    def _input(self) -> dict:
        text = " ".join(self._rng.choices(WORDS, k=self._prompt_tokens))
        return {"messages": [{"role": "user", "content": text}]}


APIS = {"grpc": GrpcCallers, "completions": CompletionCallers, "chat": ChatCallers}


async def drive(
    server: processes.Process,
    num_callers: int,
    seconds: float,
    prompt_tokens: int,
    keys: Sequence[str | None] = (None,),
    api: str = "grpc",
) -> dict[str, float]:
    """Loads the server, and measures a window of `seconds` once the load is steady."""
    callers = APIS[api](server.events("listening")[0], prompt_tokens, keys)
    children = server.popen.children()

    async def counters() -> list[float]:
        tokens = await callers.num_tokens()
        frontends = sum(sum(child.cpu_times()[:2]) for child in children)
        clocks = [time.monotonic(), server.cpu_seconds(), frontends, time.process_time()]
        return [tokens, callers.num_messages, *clocks]

    async with asyncio.TaskGroup() as running:
        tasks = [running.create_task(callers.call_repeatedly(i)) for i in range(num_callers)]
        await asyncio.sleep(WARM_UP_SECONDS)
        before = await counters()
        await asyncio.sleep(seconds)
        changes = [now - then for now, then in zip(await counters(), before, strict=True)]
        for task in tasks:
            task.cancel()
    await callers.close()
    tokens, messages, elapsed, scheduler, frontends, own = changes
    return {
        "tokens_per_second": round(tokens / elapsed),
        "tokens_per_scheduler_cpu_second": round(tokens / scheduler),
        "tokens_per_frontend_cpu_second": round(tokens / frontends),
        "tokens_per_message": round(tokens / messages, 1),
        "scheduler_cores": round(scheduler / elapsed, 2),
        "frontend_cores": round(frontends / elapsed, 2),
        "caller_cores": round(own / elapsed, 2),
    }


def measure(
    workers: int,
    seconds: float = 10,
    python: Path | None = None,
    api: str = "grpc",
    max_num_seqs: int = MAX_NUM_SEQS,
    step_ms: float = STEP_MS,
    **options: object,
) -> dict[str, float]:
    num_blocks = BLOCKS_FOR_EACH_SLOT * max_num_seqs
    with simulated_workers.fleet(
        workers, step_ms / 1000, num_blocks, python, max_num_seqs=max_num_seqs, **options
    ) as server:
        num_callers = int(workers * max_num_seqs * CALLERS_FOR_EACH_SLOT)
        row = asyncio.run(drive(server, num_callers, seconds, PROMPT_TOKENS, api=api))
        return {"workers": workers} | row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--apis", nargs="+", choices=APIS, default=["grpc"])
    parser.add_argument("--max-num-seqs", type=int, default=MAX_NUM_SEQS, help="of each worker")
    parser.add_argument("--step-ms", type=float, default=STEP_MS)
    parser.add_argument("--seconds", type=float, default=10, help="to measure each fleet for")
    parser.add_argument("--rounds", type=int, default=1, help="each figure is their median")
    parser.add_argument("--api-server-count", type=int, default=1)
    parser.add_argument("--against", metavar="COMMIT", help="time that commit too, in turn")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each fleet")
    options = parser.parse_args()
    pythons = {"": None}
    if options.against:
        pythons["baseline_"] = baseline.python_of(options.against)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each HTTP caller has a connection
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 16384), hard_limit))

    def one_round(workers: int, api: str) -> dict[str, float]:
        names = "max_num_seqs", "step_ms", "api_server_count"
        settings = {name: getattr(options, name) for name in names}
        return {
            prefix + name: value
            for prefix, python in pythons.items()
            for name, value in measure(workers, options.seconds, python, api, **settings).items()
            if name != "workers"
        }

    for workers in options.workers:
        for api in options.apis:
            rounds = [one_round(workers, api) for _ in range(options.rounds)]
            row = {"workers": workers}
            row |= {
                name: round(statistics.median(each[name] for each in rounds), 2)
                for name in rounds[0]
            }
            words = "; ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in row.items())
            print(json.dumps({"api": api} | row) if options.json else f"{api}: {words}", flush=True)


if __name__ == "__main__":
    main()

"""What one constrained request costs the other streams of its worker, and what rate it gets.

A real scheduler, front end and grammar process serve streaming gRPC calls. The worker is simulated,
and picks a random token that the mask allows.
"""

import argparse
import asyncio
import statistics
import time
from pathlib import Path

from benchmarks import baseline, simulated_workers
from octavo import AsyncClient

TOKENS = 4000
WARM_UP_SECONDS = 1
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 40},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 300}


async def rates(address: str, count: int, seconds: float, **first: object) -> list[float]:
    """Each stream's tokens a second. The first stream has the options in `first`."""
    tokens = [0] * count

    async def read(index: int, **options: object) -> None:
        async for reply in client.stream(
            [index + 9], max_tokens=TOKENS, ignore_eos=True, **options
        ):
            tokens[index] += len(reply.choices[0].token_ids)
        raise RuntimeError("a stream ended too soon: lower --seconds")

    async with AsyncClient(address) as client, asyncio.TaskGroup() as group:
        tasks = [group.create_task(read(i, **{} if i else first)) for i in range(count)]
        while not all(tokens):
            await asyncio.sleep(0.01)
        await asyncio.sleep(WARM_UP_SECONDS)
        began, before = time.monotonic(), tokens[:]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
        elapsed = time.monotonic() - began
        return [(now - then) / elapsed for now, then in zip(tokens, before, strict=True)]


def measure(options: argparse.Namespace, python: Path | None) -> str:
    with simulated_workers.fleet(
        1, options.step_ms / 1000, python=python, link_seconds=options.link_ms / 1000
    ) as server:
        load = server.events("listening")[0]["grpc"], options.streams, options.seconds
        busy, batch, own = [], [], []
        for _ in range(options.rounds):
            free = asyncio.run(rates(*load))
            constrained, *others = asyncio.run(rates(*load, json_schema=SCHEMA))
            busy.append(statistics.mean(free) * options.step_ms / 1000)
            batch.append((constrained + sum(others)) / sum(free))
            own.append(constrained / statistics.mean(others))
    return (
        f"with no constraint, the worker is busy for {_spread(busy)} of the time; "
        f"with one, the batch has {_spread(batch)} of that rate; "
        f"the constrained request has {_spread(own)} of its neighbours' rate"
    )


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--step-ms", type=float, default=5)
    parser.add_argument("--link-ms", type=float, default=2, help="in each direction")
    parser.add_argument("--seconds", type=float, default=5, help="for each case of each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="COMMIT", help="time that commit too")
    options = parser.parse_args()
    print(measure(options, None), flush=True)
    if options.against:
        print(f"{options.against}: {measure(options, baseline.python_of(options.against))}")


if __name__ == "__main__":
    main()

"""The same chats, streamed through each HTTP API: their speed, and the front end's time a token.

The APIs take turns, and each figure is the median of its rounds. All traffic stays on loopback.
"""

import argparse
import asyncio
import statistics
import time
import uuid
from collections import defaultdict

import aiohttp

from benchmarks import processes
from octavo_scheduler.config import DEFAULT_MODEL

# Each route's names for the history and for the most tokens.
ROUTES = {
    "/v1/chat/completions": ("messages", "max_tokens"),
    "/v1/messages": ("messages", "max_tokens"),
    "/v1/responses": ("input", "max_output_tokens"),
}


async def seconds_of(url: str, route: str, streams: int, turns: int, tokens: int) -> float:
    history, most = ROUTES[route]

    async def stream(http: aiohttp.ClientSession, index: int) -> None:
        messages = [
            {"role": ("user", "assistant")[turn % 2], "content": f"Tell me of town {index + turn}."}
            for turn in range(2 * turns - 1)
        ]
        body = {history: messages, most: tokens, "stream": True, "ignore_eos": True}
        body |= {"temperature": 1, "seed": index, "cache_salt": uuid.uuid4().hex}
        async with http.post(url + route, json=body, raise_for_status=True) as reply:
            assert b"event: error" not in await reply.read()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        began = time.perf_counter()
        await asyncio.gather(*(stream(http, index) for index in range(streams)))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--turns", type=int, default=1, help="user messages in each chat")
    parser.add_argument("--tokens", type=int, default=128, help="in each answer")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with processes.octavo("serve", options.model, kv_cache_size="1GiB") as server:
        url = f"http://{server.events('ready')[0]['http']}"
        (frontend,) = [
            each
            for each in server.popen.children(recursive=True)
            if "octavo_scheduler.frontend" in each.cmdline()
        ]
        print(
            f"{'streams':>8}  {'route':24}{'tokens/s':>10}{'ratio':>8}{'front end, µs/token':>22}"
        )
        for streams in options.streams:
            count = streams * options.tokens
            speeds, micros = defaultdict(list), defaultdict(list)
            for route in list(ROUTES) * options.rounds:
                before = sum(frontend.cpu_times()[:2])
                run = seconds_of(url, route, streams, options.turns, options.tokens)
                speeds[route].append(count / asyncio.run(run))
                micros[route].append(1e6 * (sum(frontend.cpu_times()[:2]) - before) / count)
            first = next(iter(speeds.values()))
            for route, own in speeds.items():
                ratio = statistics.median(a / b for a, b in zip(own, first, strict=True))
                speed, cost = statistics.median(own), statistics.mean(micros[route])
                print(f"{streams:8}  {route:24}{speed:10.0f}{ratio:8.2f}{cost:22.0f}")


if __name__ == "__main__":
    main()

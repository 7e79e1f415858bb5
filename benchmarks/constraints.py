"""What constraints cost: their own streams' speed, and that of a plain stream beside them.

Every stream runs for the same number of tokens. The loads take turns, and each figure is the
median of its rounds, as a ratio to the plain load of the same round. All traffic stays on loopback.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import octavo
from benchmarks import processes
from octavo_scheduler.config import DEFAULT_MODEL

TOKENS = 128


def records(name: str = "people") -> dict:
    """A list of records, too long to end within the tokens."""
    fields = {
        "first_name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "role": {"enum": ["engineer", "teacher", "nurse"]},
        "biography": {"type": "string"},
    }
    person = {"type": "object", "properties": fields, "required": list(fields)}
    people = {"type": "array", "items": person, "minItems": 50}
    return {"type": "object", "properties": {name: people}, "required": [name]}


_TEXTS = {"title": {"type": "string"}, "text": {"type": "string"}}
_NOTE = {"type": "object", "properties": _TEXTS, "required": list(_TEXTS)}
FREE_STRINGS = {"type": "array", "items": _NOTE, "minItems": 50}
_WIDE = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(1000)}}
HUGE = {"type": "object", "properties": dict.fromkeys("abcdefg", _WIDE)}  # near both limits
# The options of stream `i`, by the load's name.
LOADS: dict[str, Callable[[int], dict]] = {
    "plain": lambda i: {},
    "free strings": lambda i: {"json_schema": FREE_STRINGS},
    "one schema": lambda i: {"json_schema": records()},
    "a schema each": lambda i: {"json_schema": records(f"people_{i}")},
    "a regex that forces nothing": lambda i: {"regex": "[ -~]+"},
}


def stream(client: octavo.Client, index: int, options: dict) -> tuple[float, float, int]:
    """When its first and its last token came, and how many came after the first message."""
    prompt = f"Describe the people of town {index} as JSON."
    settings = {"temperature": 1, "seed": index, "max_tokens": TOKENS, "ignore_eos": True}
    heard = [
        (time.perf_counter(), len(reply.choices[0].token_ids))
        for reply in client.stream_chat(prompt, **settings, **options)
    ]
    assert sum(count for _, count in heard) == TOKENS
    return heard[0][0], heard[-1][0], TOKENS - heard[0][1]


def throughput(client: octavo.Client, load: Callable[[int], dict], streams: int) -> float:
    """Tokens a second, from the first call to the last token."""
    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        ends = [end for _, end, _ in pool.map(lambda i: stream(client, i, load(i)), range(streams))]
    return streams * TOKENS / (max(ends) - start)


def bystander(client: octavo.Client, neighbour: Callable[[int], object], count: int) -> float:
    """A plain stream's tokens a second, while `count` callers each call again and again."""
    is_over = False

    def keep_calling(index: int) -> None:
        while not is_over:
            neighbour(index)

    with ThreadPoolExecutor(max(1, count)) as pool:
        callers = [pool.submit(keep_calling, index) for index in range(count)]
        try:
            first, last, tokens = stream(client, 1000, {})
        finally:
            is_over = True
        for caller in callers:
            caller.result()
    return tokens / (last - first)


def send_huge_schema(client: octavo.Client) -> None:
    """A new one each time, so that it is compiled."""
    client.chat("Hello", json_schema=HUGE | {"title": str(time.time())}, max_tokens=1)


def in_turn(client: octavo.Client, streams: int, name: str) -> dict[tuple[str, str], float]:
    """One short round, of one load. The order is ABBA, which cancels a drift in the machine."""
    rates = dict.fromkeys([(f"{streams} streams", each) for each in ("plain", name)], 0.0)
    for key in [*rates, *reversed(rates)]:
        rates[key] += throughput(client, LOADS[key[1]], streams) / 2
    return rates


def measure(client: octavo.Client, streams: int) -> dict[tuple[str, str], float]:
    """One round: tokens a second, by what is measured and the load."""
    rates = {}
    for name, load in LOADS.items():
        rates[f"{streams} streams", name] = throughput(client, load, streams)
        rates["one stream", name] = throughput(client, load, 1)
        rates[f"a plain stream beside {streams}", name] = bystander(
            client, lambda i, load=load: stream(client, i, load(i)), streams
        )
    alone = "a plain stream alone"
    rates[alone, "plain"] = bystander(client, lambda _: None, 0)
    rates[alone, "while a caller sends huge schemas"] = bystander(
        client, lambda _: send_huge_schema(client), 1
    )
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=list(LOADS)[1:], help="time just that load's throughput")
    options = parser.parse_args()
    with (
        processes.octavo("serve", options.model, kv_cache_size="1GiB") as server,
        octavo.Client(server.events("ready")[0]["grpc"], timeout=600) as client,
    ):
        throughput(client, LOADS["one schema"], options.streams)  # a warm-up
        one_round = partial(in_turn, name=options.only) if options.only else measure
        rounds = [one_round(client, options.streams) for _ in range(options.rounds)]
    for what, name in sorted(rounds[0], key=lambda key: key[0]):
        rate = statistics.median(each[what, name] for each in rounds)
        ratios = [each[what, name] / each[what, "plain"] for each in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{what}, {name}: {rate:.1f} tokens/s, {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()

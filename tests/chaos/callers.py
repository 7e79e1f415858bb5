"""The callers of a chaos run: both Python clients, which check every answer."""

import asyncio
import random
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from octavo import AsyncClient, Client, Error, Reply
from tests.support import chat_models, servers

ADAPTERS = ["legal", "sql"]
BAD_OPTIONS = [{"temperature": float("nan")}, {"max_tokens": 10**6}, {"stop_token_ids": [-1]}]
BAD_OPTIONS += [{"json_schema": {"$ref": "#"}}]


class Call(NamedTuple):
    """A prompt of token ids, or a chat's question."""

    input: list[int] | str
    options: dict

    def send(self, client: Client | AsyncClient, *, stream: bool):
        by_prompt, by_chat = (
            (client.stream, client.stream_chat) if stream else (client.generate, client.chat)
        )
        return (by_chat if isinstance(self.input, str) else by_prompt)(self.input, **self.options)


def catalogue(rng: random.Random) -> list[Call]:
    """Calls of every kind, many with a common prefix, and some with schemas, tools or adapters."""
    prefix = servers.random_prompt(40)
    calls = []
    for index in range(40):
        prompt = prefix * rng.randrange(2) + servers.random_prompt(rng.randint(1, 60), seed=index)
        options = {"max_tokens": rng.randint(1, 150), "logprobs": True}
        if index % 8 == 0:
            options |= {"beam_width": 3, "n": 3}
        else:
            options |= {"n": rng.choice([1, 1, 3]), "repetition_penalty": rng.choice([1, 1.2])}
            options |= {"stop": rng.choice([[], ["w1", "one"]]), "ignore_eos": True, "seed": index}
        calls.append(Call(prompt, options))
    tools = [chat_models.WEATHER | {"strict": True}, chat_models.NOW]
    thinking = {"chat_template_kwargs": {"open": True}, "thinking_token_budget": 20}
    kinds = [
        {"json_schema": chat_models.RECORD},
        {"tools": tools, "tool_choice": "required", "n": 2},
        {"regex": "([a-z]{3} = [0-9]; ){30}"},
        {"tools": tools, "tool_choice": "get_weather"} | thinking,
    ]
    for index in range(24):
        common = {"seed": index, "max_tokens": 120, "logprobs": index % 3 > 0}
        calls.append(Call("Weather?", kinds[index % len(kinds)] | common))
    for call in calls:
        call.options["model"] = rng.choice([None, *ADAPTERS])
    return calls


def answer_of(replies: Iterable[Reply]) -> list:
    """All that a caller gets of each choice, whether it came whole or in pieces."""
    parts = sorted((c for reply in replies for c in reply.choices), key=lambda c: c.index)
    choices = [list(run) for _, run in groupby(parts, lambda part: part.index)]
    return [
        (
            [token for part in choice for token in part.token_ids],
            [entry for part in choice for entry in part.logprobs],
            "".join(part.text for part in choice),
            "".join(part.reasoning for part in choice),
            "".join(c.id + c.name + c.arguments for part in choice for c in part.tool_calls),
            (choice[-1].finish_reason, choice[-1].matched_stop, choice[-1].beam_score),
        )
        for choice in choices
    ]


@dataclass
class Caller:
    """Makes one call after another until `done` is set. Any failure of a call ends the run."""

    address: str
    expected: list[tuple[Call, list]]
    done: threading.Event
    rng: random.Random
    counts: Counter = field(default_factory=Counter)
    longest_pause: float = 0.0  # between two messages of a stream

    def run(self) -> None:
        with Client(self.address) as client:
            while not self.done.is_set():
                call, expected = self.rng.choice(self.expected)
                kind = self.rng.choices(["stream", "whole", "cancelled", "refused"], [8, 2, 2, 1])[
                    0
                ]
                if kind == "stream":
                    timed = [(time.monotonic(), reply) for reply in call.send(client, stream=True)]
                    self._check(call, timed, expected)
                elif kind == "whole":
                    self._check(call, [(0, call.send(client, stream=False))], expected)
                elif kind == "cancelled":
                    with closing(call.send(client, stream=True)) as stream:
                        next(stream)
                    self.counts[kind] += 1
                else:
                    self._be_refused(client)

    def run_async(self) -> None:
        async def run() -> None:
            async with AsyncClient(self.address) as client:
                while not self.done.is_set():
                    call, expected = self.rng.choice(self.expected)
                    async with aclosing(call.send(client, stream=True)) as stream:
                        timed = [(time.monotonic(), reply) async for reply in stream]
                    self._check(call, timed, expected)

        asyncio.run(run())

    def _check(self, call: Call, timed: list[tuple[float, Reply]], expected: list) -> None:
        times, replies = zip(*timed, strict=True)
        assert answer_of(replies) == expected, call
        self.longest_pause = max([self.longest_pause, *map(float.__sub__, times[1:], times)])
        self.counts.update(checked=1, tokens=replies[-1].usage.completion_tokens)
        if len({reply.id for reply in replies}) > 1:
            self.counts["resumed"] += 1
            for name in {"model", "tools", "json_schema", "regex"}:
                self.counts[f"resumed with {name}"] += bool(call.options.get(name))

    def _be_refused(self, client: Client) -> None:
        try:
            client.generate([5], **self.rng.choice(BAD_OPTIONS))
        except Error as error:
            if error.code != "INVALID_ARGUMENT":
                raise
            self.counts["refused"] += 1
        else:
            raise AssertionError("a bad request was answered")

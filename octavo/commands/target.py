"""The options that client commands share, and their connection to a server."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from octavo import launcher, private_server
from octavo.client import Client
from octavo.connection import TlsConfig
from octavo.replies import ModelInfo
from octavo_common.errors import FatalError
from octavo_common.options import option
from octavo_scheduler.config import API_KEY_VARIABLES, DEFAULT_MODEL


@dataclass(frozen=True)
class TargetConfig(TlsConfig):
    """Which server a command calls. Without an address, it starts a private one."""

    address: str | None = option(
        None, "The server's gRPC HOST:PORT. Unset: start a private server."
    )
    model: str | None = option(
        None,
        f"The model, or one of a server's adapters. "
        f"Unset: the server's, or {DEFAULT_MODEL} for a private server.",
    )
    api_key: str | None = option(
        None, "The server's API key, if it requires one.", envvar=API_KEY_VARIABLES
    )


@dataclass(frozen=True)
class AnswerConfig:
    """The sampling and stopping options of `octavo generate` and `octavo chat`."""

    max_tokens: int | None = option(
        None, "The most tokens to generate. Unset: up to the context length.", min=1, max=2**31 - 1
    )
    temperature: float | None = option(
        None, "The sampling temperature. 0 is greedy. Unset: the model's default."
    )
    top_p: float | None = option(
        None, "Sample from the likeliest tokens whose probabilities add up to this."
    )
    seed: int | None = option(
        None, "The sampling seed, for a repeatable answer.", min=-(2**63), max=2**63 - 1
    )
    # No environment variable, because typer would split its value at spaces.
    stop: list[str] | None = option(None, "Stop at this string. Can be repeated.", envvar=None)


@contextmanager
def own_server(
    target: TargetConfig, **private_options: object
) -> Iterator[launcher.LocalServer | None]:
    """Without --address, yields a private server, which runs until exit."""
    if target.address:
        yield None
        return
    if target.tls or target.ca_file:
        raise FatalError("--tls and --ca-file need --address")
    model = target.model or DEFAULT_MODEL
    options = launcher.private_options(model) | private_options
    private_server.check(options)
    if not sys.stderr.isatty():  # on a terminal, the start-up display says this
        print(f"No --address given: starting a private server for {model}.", file=sys.stderr)
    with private_server.start(options) as server:
        if not sys.stderr.isatty():
            print(f"Running on the {server.backend} back end.", file=sys.stderr)
        yield server


@contextmanager
def address_of(target: TargetConfig, **private_options: object) -> Iterator[str]:
    """Yields --address, or else the address of a private server."""
    with own_server(target, **private_options) as server:
        yield server.address if server else str(target.address)


@contextmanager
def connect(target: TargetConfig, **client_options: Any) -> Iterator[Client]:
    """Yields a client, after checking that the server answers and serves --model."""
    with ExitStack() as stack:
        address = stack.enter_context(address_of(target))
        client = Client(
            address,
            api_key=target.api_key,
            tls=target.tls,
            ca_file=target.ca_file,
            **client_options,
        )
        stack.enter_context(client)
        info = client.model_info(timeout=30)
        if target.address and target.model not in (None, *info.served_names, *info.adapters):
            served = " and ".join(info.served_names + ["its adapters"] * bool(info.adapters))
            raise FatalError(f"{address} serves {served}, not --model {target.model}")
        yield client


def adapter_option(target: TargetConfig, info: ModelInfo) -> dict[str, str]:
    """The option that makes requests use --model, if that is an adapter."""
    return {"model": target.model} if target.model and target.model in info.adapters else {}

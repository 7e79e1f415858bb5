"""The server that a command talks to, and how it asks."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from octavo import launcher
from octavo.client import Client
from octavo.connection import TlsConfig
from octavo_common.errors import FatalError
from octavo_common.options import option
from octavo_scheduler.config import DEFAULT_MODEL


@dataclass(frozen=True)
class TargetConfig(TlsConfig):
    address: str | None = option(None, "A server's HOST:PORT. Unset: start a private one.")
    model: str | None = option(None, f"Unset: the server's, or {DEFAULT_MODEL} for a private one.")
    api_key: str | None = option(None, "The server's key, if it asks for one.")


@dataclass(frozen=True)
class AnswerConfig:
    max_tokens: int | None = option(None, "Unset: as far as there is room.", min=1, max=2**31 - 1)
    temperature: float | None = option(None, "0 is greedy. Unset: the model's default.")
    top_p: float | None = option(None, "Keep the best tokens that hold this much probability.")
    seed: int | None = option(None, "Repeats an answer.", min=-(2**63), max=2**63 - 1)
    # No variable, since one would be split at its spaces.
    stop: list[str] | None = option(None, "End at this string. Repeat it for several.", envvar=None)


@contextmanager
def address_of(target: TargetConfig) -> Iterator[str]:
    if target.address:
        yield target.address
        return
    if target.tls or target.ca_file:
        raise FatalError("--tls and --ca-file need --address")
    model = target.model or DEFAULT_MODEL
    print(f"No --address given: starting a private server for {model}.", file=sys.stderr)
    with launcher.launch(launcher.private_options(model)) as server:
        print(f"Running on the {server.backend} back end.", file=sys.stderr)
        yield server.address


@contextmanager
def connect(target: TargetConfig) -> Iterator[Client]:
    with ExitStack() as stack:
        address = stack.enter_context(address_of(target))
        client = Client(address, api_key=target.api_key, tls=target.tls, ca_file=target.ca_file)
        stack.enter_context(client)
        served = client.model_info(timeout=30).model
        if target.address and target.model not in (None, served):
            raise FatalError(f"{address} serves {served}, not --model {target.model}")
        yield client

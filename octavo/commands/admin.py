"""The operator's commands: `octavo status`, `drain`, `load-adapter` and `unload-adapter`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import grpc
import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from octavo.commands import status_view
from octavo.connection import DEFAULT_ADDRESS, TlsConfig, bearer, open_channel
from octavo.errors import translated
from octavo_common import user_secret
from octavo_common.errors import FatalError
from octavo_common.options import option
from octavo_common.protos import admin_pb2 as pb
from octavo_common.protos.admin_pb2_grpc import AdminServiceStub

_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class AdminConfig:
    """The options for reaching a server's admin service."""

    address: str = option(DEFAULT_ADDRESS, "The server's HOST:PORT.")
    admin_key: str | None = option(
        None,
        "The server's admin key. Unset: this user's own secret, for a server that has no such key.",
    )


def status(
    options: AdminConfig,
    security: TlsConfig,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the status as one line of JSON.")
    ] = False,
) -> None:
    """Show the model, the load, the workers and the teams."""
    with suppress(KeyboardInterrupt), _connect(options, security) as admin:
        admin.show_status(as_json=as_json, watch=watch)


def drain(
    worker: Annotated[str, typer.Argument(metavar="ID", help="An ID from `octavo status`.")],
    options: AdminConfig,
    security: TlsConfig,
) -> None:
    """Move a worker's requests to other workers, then stop it."""
    with _connect(options, security) as admin:
        admin.drain(worker)


def load_adapter(
    name: Annotated[str, typer.Argument(help="What requests are to call it.")],
    path: Annotated[
        str, typer.Argument(help="A folder on the scheduler's host, or a Hugging Face name.")
    ],
    options: AdminConfig,
    security: TlsConfig,
) -> None:
    """Serve a LoRA adapter, in place of any with that name."""
    with _connect(options, security) as admin:
        # The scheduler has another working directory.
        admin.load_adapter(
            name, str(Path(path).absolute()) if path and Path(path).is_dir() else path
        )


def unload_adapter(
    name: Annotated[str, typer.Argument(help="As it was loaded.")],
    options: AdminConfig,
    security: TlsConfig,
) -> None:
    """Stop serving a LoRA adapter. Its open requests still finish."""
    with _connect(options, security) as admin:
        admin.unload_adapter(name)


@contextmanager
def _connect(options: AdminConfig, security: TlsConfig) -> Iterator["Admin"]:
    with open_channel(options.address, security) as channel, translated(options.address):
        yield Admin(channel, options.admin_key)


class Admin:
    """A client of the admin service that prints its results."""

    def __init__(self, channel: grpc.Channel, key: str | None) -> None:
        self._service = AdminServiceStub(channel)
        self._key = key

    def show_status(self, *, as_json: bool, watch: bool) -> None:
        stats = self._stats()
        if as_json:
            print(status_view.as_json(stats), flush=True)
            for later in self._watch() if watch else ():
                print(status_view.as_json(later) if later else "null", flush=True)
        elif watch:
            with Live(status_view.as_tables(stats), auto_refresh=False) as live:
                for later in self._watch():
                    view = status_view.as_tables(later) if later else Text("No answer.")
                    live.update(view, refresh=True)
        else:
            Console().print(status_view.as_tables(stats))

    def drain(self, worker: str) -> None:
        """Asks the scheduler to drain a worker, and waits until the worker has left."""
        self._call("DrainWorker", pb.DrainWorkerRequest(id=worker))
        while worker in [each.id for each in self._stats().workers]:
            time.sleep(0.2)
        print(f"{worker} has left the fleet.")

    def load_adapter(self, name: str, path: str) -> None:
        """The call has no deadline, since the adapter may have to be downloaded."""
        reply = self._call("LoadAdapter", pb.LoadAdapterRequest(name=name, path=path), timeout=None)
        print(f"{name} is served, with the digest {reply.digest}.")

    def unload_adapter(self, name: str) -> None:
        self._call("UnloadAdapter", pb.UnloadAdapterRequest(name=name))
        print(f"{name} is no longer served.")

    def _watch(self) -> Iterator[pb.GetStatsResponse | None]:
        """Yields the stats every second, or None when the call fails."""
        while True:
            time.sleep(1)
            try:
                yield self._stats()
            except grpc.RpcError:
                yield None

    def _stats(self) -> pb.GetStatsResponse:
        stats: pb.GetStatsResponse = self._call("GetStats", pb.GetStatsRequest())
        return stats

    def _call(self, method: str, request: object, timeout: float | None = _TIMEOUT_SECONDS) -> Any:
        key = self._key
        with suppress(FatalError):  # the server then says which key it needs, if any
            if not key and os.path.lexists(user_secret.path()):
                key = user_secret.proof(user_secret.get(), f"/octavo.v1.AdminService/{method}")
        return getattr(self._service, method)(request, metadata=bearer(key), timeout=timeout)

"""The operator's commands: `octavo status`, `drain`, `load-adapter` and `unload-adapter`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import grpc
import typer
from google.protobuf.json_format import MessageToJson
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from octavo.connection import DEFAULT_ADDRESS, TlsConfig, bearer, open_channel
from octavo.errors import translated
from octavo_common.options import option
from octavo_common.protos import admin_pb2 as pb
from octavo_common.protos.admin_pb2_grpc import AdminServiceStub

_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class AdminConfig:
    """The options for reaching a server's admin service."""

    address: str = option(DEFAULT_ADDRESS, "The server's HOST:PORT.")
    admin_key: str | None = option(None, "The server's admin key, if it requires one.")


def status(
    options: AdminConfig,
    security: TlsConfig,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the status as one line of JSON.")
    ] = False,
) -> None:
    """Show the queue and the workers."""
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
        self._metadata = bearer(key)

    def show_status(self, *, as_json: bool, watch: bool) -> None:
        stats = self._stats()
        if as_json:
            print(_json(stats), flush=True)
            for later in self._watch() if watch else ():
                print(_json(later) if later else "null", flush=True)
        elif watch:
            with Live(_table(stats), auto_refresh=False) as live:
                for later in self._watch():
                    live.update(_table(later) if later else Text("No answer."), refresh=True)
        else:
            Console().print(_table(stats))

    def drain(self, worker: str) -> None:
        """Asks the scheduler to drain a worker, and waits until the worker has left."""
        request = pb.DrainWorkerRequest(id=worker)
        self._service.DrainWorker(request, metadata=self._metadata, timeout=_TIMEOUT_SECONDS)
        while worker in [each.id for each in self._stats().workers]:
            time.sleep(0.2)
        print(f"{worker} has left the fleet.")

    def load_adapter(self, name: str, path: str) -> None:
        """It has no deadline, since the adapter may have to be downloaded."""
        request = pb.LoadAdapterRequest(name=name, path=path)
        reply = self._service.LoadAdapter(request, metadata=self._metadata)
        print(f"{name} is served, with the digest {reply.digest}.")

    def unload_adapter(self, name: str) -> None:
        request = pb.UnloadAdapterRequest(name=name)
        self._service.UnloadAdapter(request, metadata=self._metadata, timeout=_TIMEOUT_SECONDS)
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
        request = pb.GetStatsRequest()
        return self._service.GetStats(request, metadata=self._metadata, timeout=_TIMEOUT_SECONDS)


def _json(stats: pb.GetStatsResponse) -> str:
    return MessageToJson(
        stats,
        indent=None,
        preserving_proto_field_name=True,
        always_print_fields_with_no_presence=True,
    )


def _table(stats: pb.GetStatsResponse) -> Group:
    table = Table("ID", "HOST", "PID", "BACK END", "STATE", "RUNNING", "BLOCKS", "STEPS", box=None)
    if has_adapters := any(worker.adapters for worker in stats.workers):
        table.add_column("ADAPTERS")
    for worker in stats.workers:
        state = pb.WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower()
        blocks = f"{worker.num_used_blocks}/{worker.num_blocks}"
        cells = worker.id, worker.host, worker.pid, worker.backend, state, worker.num_running
        adapters = [", ".join(worker.adapters)] if has_adapters else []
        table.add_row(*(Text(str(cell)) for cell in (*cells, blocks, worker.num_steps, *adapters)))
    summary = (
        f"{stats.num_running} running, {stats.num_waiting} waiting; {stats.num_preemptions} "
        f"preemptions, {stats.num_swaps} swaps, {stats.num_migrations} migrations"
    )
    return Group(Text(summary), table if stats.workers else Text("No workers."))

"""The operator's commands: the fleet at a glance, and retiring a worker."""

import time

import grpc
from google.protobuf.json_format import MessageToJson
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from octavo.connection import bearer
from octavo_common.protos import admin_pb2 as pb
from octavo_common.protos.admin_pb2_grpc import AdminServiceStub

_TIMEOUT_SECONDS = 10


class Admin:
    def __init__(self, channel: grpc.Channel, key: str | None) -> None:
        self._service, self._metadata = AdminServiceStub(channel), bearer(key)

    def show_status(self, *, as_json: bool, watch: bool) -> None:
        if as_json:
            print(_json(self._stats()), flush=True)
            while watch:
                time.sleep(1)
                print(_json(self._stats()), flush=True)
        elif watch:
            with Live(_table(self._stats()), auto_refresh=False) as live:
                while True:
                    time.sleep(1)
                    live.update(_table(self._stats()), refresh=True)
        else:
            Console().print(_table(self._stats()))

    def drain(self, worker: str) -> None:
        """Returns once the worker has left."""
        request = pb.DrainWorkerRequest(id=worker)
        self._service.DrainWorker(request, metadata=self._metadata, timeout=_TIMEOUT_SECONDS)
        while worker in [each.id for each in self._stats().workers]:
            time.sleep(0.2)
        print(f"{worker} is drained.")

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
    for worker in stats.workers:
        state = pb.WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower()
        blocks = f"{worker.num_used_blocks}/{worker.num_blocks}"
        cells = worker.id, worker.host, worker.pid, worker.backend, state, worker.num_running
        table.add_row(*(Text(str(cell)) for cell in (*cells, blocks, worker.num_steps)))
    summary = (
        f"{stats.num_running} running, {stats.num_waiting} waiting; {stats.num_preemptions} "
        f"preemptions, {stats.num_swaps} swaps, {stats.num_migrations} migrations"
    )
    return Group(Text(summary), table if stats.workers else Text("No workers."))

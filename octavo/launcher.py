"""Runs a scheduler and its local workers as child processes."""

import contextlib
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping

import grpc

from octavo_common.errors import FatalError
from octavo_common.options import environment_name
from octavo_common.protos import admin_pb2, admin_pb2_grpc

_POLL_SECONDS = 0.05
_STOP_SECONDS = 5


def exit_with_launcher() -> None:
    """For a child. The system closes its stdin when the launcher dies, even by SIGKILL."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def announce(api_address: str, worker_address: str) -> None:
    """For a child scheduler: tells the launcher which ports it got."""
    print(api_address, worker_address, flush=True)


class LocalServer:
    def __init__(self, options: Mapping[str, object]) -> None:
        # Options travel in the environment, which other users of the host cannot read.
        settings = {environment_name(k): str(v) for k, v in options.items() if v is not None}
        self._environment = os.environ | settings
        self._children: list[subprocess.Popen[str]] = []
        self._scheduler: subprocess.Popen[str]
        self._workers: list[subprocess.Popen[str]] = []
        self.address = self.backend = ""

    def start(self, worker_bind: str, num_workers: int) -> None:
        self._scheduler = self._spawn("scheduler", "--worker-bind", worker_bind)
        # A worker's imports are slow, so it starts at once unless it must wait for a port number.
        if not worker_bind.startswith("ipc://"):
            worker_bind = self._await_addresses()
        worker = ("worker", "--scheduler", _dialable(worker_bind))
        self._workers = [self._spawn(*worker) for _ in range(num_workers)]
        if not self.address:
            self._await_addresses()
        self._await_workers()

    def watch(self) -> None:
        """Returns only by an exception: when the scheduler, or the last worker, has exited."""
        while True:
            time.sleep(0.5)
            self._check(all_workers=False)

    def stop(self) -> None:
        for child in self._children:
            child.terminate()
        for child in self._children:
            with child:
                try:
                    child.wait(_STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    child.kill()

    def _spawn(self, *arguments: str) -> subprocess.Popen[str]:
        child = subprocess.Popen(
            # -P: a folder named like one of our dependencies must not shadow it.
            [sys.executable, "-P", "-m", "octavo", *arguments, "--supervised"],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if arguments[0] == "scheduler" else None,
            text=True,
            start_new_session=True,  # Ctrl-C reaches only the launcher, which stops the rest
        )
        self._children.append(child)
        return child

    def _await_addresses(self) -> str:
        assert self._scheduler.stdout
        while not select.select([self._scheduler.stdout], [], [], _POLL_SECONDS)[0]:
            self._check(all_workers=True)
        if not (line := self._scheduler.stdout.readline()):
            self._scheduler.wait()
            self._check(all_workers=True)
        self.address, worker_address = line.rstrip("\n").split(" ", 1)
        return worker_address

    def _await_workers(self) -> None:
        pids = {worker.pid for worker in self._workers}
        with open_channel(_dialable(self.address)) as channel:
            admin = admin_pb2_grpc.AdminServiceStub(channel)
            while pids:
                self._check(all_workers=True)
                with contextlib.suppress(grpc.RpcError):
                    workers = admin.GetStats(admin_pb2.GetStatsRequest(), timeout=5).workers
                    for worker in workers:
                        if worker.pid in pids and worker.state == admin_pb2.WORKER_STATE_READY:
                            pids.remove(worker.pid)
                            self.backend = worker.backend
                time.sleep(_POLL_SECONDS)

    def _check(self, *, all_workers: bool) -> None:
        if (status := self._scheduler.poll()) is not None:
            raise FatalError(f"the scheduler exited with status {status}")
        exited = [status for worker in self._workers if (status := worker.poll()) is not None]
        if exited and (all_workers or len(exited) == len(self._workers)):
            raise FatalError(f"a worker exited with status {exited[-1]}")


@contextlib.contextmanager
def launch(options: Mapping[str, object], num_workers: int = 1) -> Iterator[LocalServer]:
    """Yields a server whose workers are all ready. `options` are config fields, by name."""
    server = LocalServer(options)
    with contextlib.ExitStack() as stack:
        if not (worker_bind := options.get("worker_bind")):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="octavo-"))
            worker_bind = f"ipc://{folder}/workers"
        stack.callback(server.stop)
        server.start(str(worker_bind), num_workers)
        yield server


def open_channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])


def _dialable(address: str) -> str:
    return address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")

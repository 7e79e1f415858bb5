"""Runs a scheduler and its local workers as child processes."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from subprocess import TimeoutExpired
from typing import Any

from octavo.private_folder import private_folder
from octavo.supervised import Supervised
from octavo_common import processes
from octavo_common.errors import FatalError, OptionError
from octavo_common.options import environment_name

_EXIT_SECONDS = 5  # for the scheduler to exit, once its requests have ended


class LocalServer:
    """A scheduler and its workers on this host, as `octavo serve` and `octavo.LLM` run them."""

    def __init__(self, options: Mapping[str, object], folder: str) -> None:
        self._environment = environment_for(options)
        self._worker_bind = str(options["worker_bind"])
        self._child = partial(Supervised, environment=self._environment, folder=folder)
        self._scheduler = self._child(["scheduler"])
        self._workers: list[Supervised] = []
        self._is_stopping = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)

    @property
    def status(self) -> dict[str, Any]:
        """The scheduler's latest `Report`."""
        return self._scheduler.report

    @property
    def address(self) -> str:
        return _dialable(self.status["grpc"])

    @property
    def backend(self) -> str:
        return str(self.status["backends"][self._workers[0].process.pid])

    def start_workers(self, count: int) -> None:
        """Returns once they have all joined. From then on, any that crashes is replaced."""
        # A worker's imports are slow, so it starts at once unless it needs a port or a secret.
        address = self._worker_bind
        if not address.startswith("ipc://") or "OCTAVO_LINK_SECRET_FILE" in self._environment:
            self._await(lambda: "workers" in self.status)
            address = _dialable(self.status["workers"])
        for _ in range(count):
            self._workers.append(self._child(["worker", "--scheduler", address]))
        pids = {worker.process.pid for worker in self._workers}
        self._await(lambda: pids <= set(self.status.get("backends", ())))
        self._supervisor.start()

    def failure(self) -> str | None:
        """Why the scheduler has exited, if it has."""
        return self._scheduler.failure()

    def wait(self) -> None:
        """Waits for the scheduler to exit. Raises FatalError if it failed."""
        if self._scheduler.process.wait():
            raise FatalError(self._scheduler.failure())

    def stop(self) -> None:
        """Stops the scheduler first, since it needs the workers to finish its requests."""
        self._is_stopping.set()
        try:
            if self._supervisor.is_alive():
                self._supervisor.join()
            self._scheduler.process.send_signal(processes.STOP)
            with suppress(TimeoutExpired):
                self._scheduler.process.wait(self.status.get("seconds_to_stop", 0) + _EXIT_SECONDS)
        except KeyboardInterrupt:  # at a second signal, the scheduler fails its requests at once
            self._scheduler.process.send_signal(processes.STOP_NOW)
            with suppress(KeyboardInterrupt, TimeoutExpired):
                self._scheduler.process.wait(_EXIT_SECONDS)
        # Workers have no work without the scheduler, and would only log that they lost it.
        for child in (*self._workers, self._scheduler):
            child.process.end()

    def _supervise(self) -> None:
        """Replaces workers that crash or hang."""
        while not self._is_stopping.wait(0.2):
            for worker in self._workers:
                if worker.is_stopped() and worker.process.pid not in self.status["backends"]:
                    worker.process.kill()
                worker.restart_if_crashed()

    def _await(self, condition: Callable[[], bool]) -> None:
        while not condition():
            for child in (self._scheduler, *self._workers):
                if failure := child.failure():
                    raise FatalError(failure)
            time.sleep(0.02)


@contextmanager
def launch(options: Mapping[str, object], num_workers: int = 1) -> Iterator[LocalServer]:
    """Yields a server whose workers are all ready. `options` are config fields, by name."""
    with private_folder() as folder:
        defaults = {"worker_bind": f"ipc://{folder.socket}", "gpu_claims": folder.path}
        settings = defaults | {k: v for k, v in options.items() if v is not None}
        on_host = max(num_workers, int(str(settings.get("workers_on_host", 1))))
        server = LocalServer(settings | {"workers_on_host": on_host}, folder.path)
        try:
            server.start_workers(num_workers)
            yield server
        finally:
            server.stop()


def private_options(model: str) -> dict[str, object]:
    """The options of a server for this process alone. An empty value unsets the environment's."""
    names = ["api_key", "keys_file", "admin_key", "ssl_certfile", "ssl_keyfile", "state_dir"]
    unset = dict.fromkeys(names, "") | {"private": True}
    quiet = {"log_level": os.environ.get("OCTAVO_LOG_LEVEL", "warning")}
    return {"model": model, "host": "127.0.0.1", "grpc_port": 0, "http_port": 0} | unset | quiet


def environment_for(options: Mapping[str, object]) -> dict[str, str]:
    """Options travel to a child in its environment, which other users of the host cannot read."""
    settings = {}
    for name, value in options.items():
        try:
            if value is not None:
                settings[environment_name(name)] = as_text(value)
        except (TypeError, ValueError) as error:
            raise OptionError(name, str(error)) from None
    settings["VLLM_API_KEY"] = ""  # any key is already among the options
    settings["OCTAVO_CONFIG"] = ""  # the config file is already applied
    inherited = {name: value for name, value in os.environ.items() if name not in settings}
    return inherited | {name: value for name, value in settings.items() if value}


def as_text(value: object) -> str:
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    text = "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if "\0" in text:
        raise ValueError("it holds a null character")
    return text


def _dialable(address: str) -> str:
    """Turns an address that listens on every interface into one that can be connected to."""
    return address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")

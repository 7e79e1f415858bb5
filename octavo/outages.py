"""Watches a batch's server, while the batch's client retries each call without a limit.

The time limit applies to each outage, not each call, since a call may queue for hours.
"""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tqdm import tqdm

from octavo.connection import TlsConfig, open_channel
from octavo.errors import Error
from octavo.launcher import LocalServer

T = TypeVar("T")

LIMIT_SECONDS = 30 * 60  # for each outage: long enough to replace a host and load a large model

_QUIET_SECONDS = 1  # the server is probed after this long with no outcome
_PROBE_SECONDS = 5


class Outage(Error):
    """A batch has no server, so the same batch may succeed later."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "UNAVAILABLE")


class Watch:
    """Reports each outage on stderr, and raises `Outage` once waiting is pointless."""

    def __init__(
        self, address: str, security: TlsConfig | None = None, private: LocalServer | None = None
    ) -> None:
        """`private` is the server itself, if this process has started the server."""
        self._address = address
        self._private = private
        self._channel = open_channel(address, security)
        self._health = health_pb2_grpc.HealthStub(self._channel)
        self._away_since: float | None = None

    def wait(self, take: Callable[..., T]) -> T:
        """The result of `take(timeout=...)`, which is a queue's `get` or a future's `result`."""
        while True:
            with suppress(Empty, TimeoutError):
                result = take(timeout=_QUIET_SECONDS)
                self._note_served()
                return result
            self._check()

    def close(self) -> None:
        self._channel.close()

    def _check(self) -> None:
        if self._private and (failure := self._private.failure()):
            raise Outage(f"the private server has stopped: {failure}")
        if not (trouble := self._trouble()):
            self._note_served()
            return
        state, limit = f"{self._address} {trouble}", f"{LIMIT_SECONDS / 60:g} minutes"
        if self._away_since is None:
            self._away_since = time.monotonic()
            tqdm.write(f"{state}: waiting for up to {limit}.", sys.stderr)
        elif time.monotonic() - self._away_since > LIMIT_SECONDS:
            raise Outage(f"{state}, after {limit}")

    def _note_served(self) -> None:
        if self._away_since is not None:
            seconds, self._away_since = time.monotonic() - self._away_since, None
            tqdm.write(f"Going on, after {seconds:.0f} s.", sys.stderr)

    def _trouble(self) -> str | None:
        try:
            reply = self._health.Check(health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS)
        except grpc.RpcError as error:
            # A proxy has no route to the server.
            is_unrouted = error.code() is grpc.StatusCode.UNIMPLEMENTED
            return None if is_unrouted else "does not answer"
        is_serving = reply.status == health_pb2.HealthCheckResponse.SERVING
        return None if is_serving else "has no worker that is ready"

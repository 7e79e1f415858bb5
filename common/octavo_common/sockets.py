"""What both ends of the worker link agree on, below the messages: frames, heartbeats and keys."""

import hashlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85

from octavo_common import user_secret
from octavo_common.errors import FatalError
from octavo_common.options import option

DEFAULT_WORKER_ADDRESS = "tcp://127.0.0.1:50052"
_SECRET_FILE_SECONDS = 10
_FRAME_BYTES = 16 << 10
# Stored as ints, because combining the library's enum flags takes microseconds.
DONTWAIT = int(zmq.DONTWAIT)
DONTWAIT_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)


@dataclass(frozen=True)
class LinkConfig:
    """The options of the worker link, which both ends take."""

    link_secret: str | None = option(
        None,
        "Encrypts and authenticates the worker link. Unset: this user's own secret on this host.",
        secret=True,
    )
    link_secret_file: Path | None = option(
        None, "A file that holds that secret. The scheduler creates it if it is missing."
    )


class KeyPair(NamedTuple):
    """CURVE keys, in Z85."""

    public: bytes
    secret: bytes


class LinkKeys(NamedTuple):
    """Both ends' keys. Each end derives them from the shared secret."""

    scheduler: KeyPair
    worker: KeyPair

    def secure_worker(self, socket: zmq.Socket[Any]) -> None:
        """Gives a worker's socket its keys. Call it before the socket connects."""
        socket.curve_publickey, socket.curve_secretkey = self.worker
        socket.curve_serverkey = self.scheduler.public


def configure(socket: zmq.Socket[Any], *, ipv6: bool) -> None:
    """Sets the options that both ends' sockets need."""
    # ZeroMQ's own thread answers these heartbeats, so they go on during a long step.
    socket.heartbeat_ivl = 500
    socket.heartbeat_timeout = 3000
    socket.linger = 0
    socket.ipv6 = ipv6


def send(socket: zmq.SyncSocket, data: bytes) -> None:
    """Sends a message without blocking, as frames of a bounded size.

    Heartbeats queue behind a message, but each frame that arrives counts as one. A message in one
    frame would make a slow link time out.
    """
    last = max(0, len(data) - 1) // _FRAME_BYTES * _FRAME_BYTES
    for start in range(0, last, _FRAME_BYTES):
        socket.send(data[start : start + _FRAME_BYTES], DONTWAIT_MORE)
    socket.send(data[last:], DONTWAIT)


def receive(socket: zmq.SyncSocket) -> bytes:
    """The rest of the current message, with its frames joined."""
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return b"".join([frame.bytes for frame in frames])


def create_secret_file(config: LinkConfig) -> None:
    """Writes a random secret to `--link-secret-file`, if that file is missing."""
    if file := config.link_secret_file:
        try:
            user_secret.create(file)
        except OSError as error:
            raise FatalError(
                f"cannot create --link-secret-file {file}: {error.strerror}"
            ) from error


def await_secret_file(config: LinkConfig) -> None:
    """Gives a scheduler that was started at the same time a moment to create the file."""
    deadline = time.monotonic() + _SECRET_FILE_SECONDS
    while (file := config.link_secret_file) and not os.access(file, os.F_OK):
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)


def stated_secret(config: LinkConfig) -> str | None:
    """The link secret, if an option gives one."""
    secret = config.link_secret
    if file := config.link_secret_file:
        if secret:
            raise FatalError("give --link-secret or --link-secret-file, not both")
        try:
            secret = file.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise FatalError(f"cannot read --link-secret-file {file}: {error}") from error
    if secret is not None and len(secret := secret.strip()) < user_secret.SHORTEST:
        raise FatalError(f"the link secret must have at least {user_secret.SHORTEST} characters")
    return secret


def keys_for(address: str, config: LinkConfig) -> LinkKeys | None:
    """Derives the CURVE keys from the shared secret. Only a Unix socket file needs no secret."""
    if not address.startswith(("tcp://", "ipc://")):
        raise FatalError(f"{address} must look like tcp://HOST:PORT or ipc://PATH")
    if not (secret := stated_secret(config)):
        if address.startswith("ipc://") and not address.startswith("ipc://@"):  # @ names no file
            return None
        try:
            secret = user_secret.get()
        except FatalError as error:
            raise FatalError(f"{error}; or set --link-secret") from error
    # A slow hash, since a recorded handshake lets anyone test guesses.
    both = hashlib.scrypt(secret.encode(), salt=b"octavo worker link", n=2**14, r=8, p=1, dklen=64)
    halves = (z85.encode(both[:32]), z85.encode(both[32:]))
    return LinkKeys(*(KeyPair(zmq.curve_public(half), half) for half in halves))

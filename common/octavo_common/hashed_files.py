"""Reads a model's files once, both for their SHA-256 hashes and for their tensors.

A hash needs a file in order, and a model asks for its tensors in another. So a thread for each
file reads ahead and hashes, and the pieces wait in memory until the model has taken them.
"""

import errno
import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from octavo_common import weights

_PIECE_BYTES = 4 << 20
_FILES_AHEAD = 8  # counting the one that the model is reading


@dataclass
class _File:
    """One file's progress."""

    path: Path
    sha256: Future[str] = field(default_factory=Future)
    is_started: bool = False
    num_hashed: int = 0  # pieces
    # By index: each piece that is held, and how many of its bytes the model has yet to take.
    held: dict[int, tuple[bytes, int]] = field(default_factory=dict)


class HashedFiles:
    """Holds at most `room` bytes. A piece that finds no room is read again when it is wanted."""

    def __init__(self, paths: Sequence[Path], room: int = 0) -> None:
        self._files = [_File(path) for path in paths]
        self._indices = {path: index for index, path in enumerate(paths)}
        self._holds = room > 0
        self._room = room
        self._is_closed = False
        self._changed = threading.Condition()
        for file in self._files:
            if known := weights.known_sha256(file.path):
                file.is_started = True
                file.sha256.set_result(known)

    def take(self, path: Path, start: int, target: memoryview) -> tuple[int, bool]:
        """Fills the front of `target` from the piece that has byte `start`, if that is held.

        Returns how many of the target's bytes lie in that piece, and whether they are filled.
        """
        index = self._indices[path]
        self._start(self._files[index : index + _FILES_AHEAD])
        file = self._files[index]
        number, offset = divmod(start, _PIECE_BYTES)
        count = min(len(target), _PIECE_BYTES - offset)
        with self._changed:
            if self._holds:
                self._changed.wait_for(lambda: file.num_hashed > number or file.sha256.done())
            piece, untaken = file.held.pop(number, (b"", 0))
            if untaken > count:
                file.held[number] = piece, untaken - count
            else:
                self._room += len(piece)
        if len(piece) < offset + count:
            return count, False
        target[:count] = memoryview(piece)[offset : offset + count]
        return count, True

    def digest(self) -> str:
        """Joins the files' hashes. Raises OSError if a file cannot be read."""
        hashes = []
        for index, file in enumerate(self._files):
            self._start(self._files[index : index + _FILES_AHEAD])
            hashes.append(file.sha256.result())
        return weights.digest(hashes)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for file in self._files:
                file.held.clear()

    def _start(self, files: Sequence[_File]) -> None:
        for file in files:
            if not file.is_started:
                file.is_started = True
                # Not an executor's thread, which the process would wait for at its exit.
                threading.Thread(target=self._hash, args=(file,), daemon=True).start()

    def _hash(self, file: _File) -> None:
        digest = hashlib.sha256()
        try:
            with file.path.open("rb") as stream:
                while piece := stream.read(_PIECE_BYTES):
                    if self._is_closed:
                        raise OSError(errno.ECANCELED, "its checkpoint is closed", str(file.path))
                    digest.update(piece)
                    self._hold(file, piece)
            file.sha256.set_result(digest.hexdigest())
        except (OSError, MemoryError) as error:
            file.sha256.set_exception(error)
        with self._changed:
            self._changed.notify_all()

    def _hold(self, file: _File, piece: bytes) -> None:
        with self._changed:
            if self._room >= len(piece) and not self._is_closed:
                self._room -= len(piece)
                file.held[file.num_hashed] = piece, len(piece)
            file.num_hashed += 1
            self._changed.notify_all()

"""Reads a model's files once, both for their SHA-256 hashes and for their tensors.

A hash reads a file in order, but a model asks for its tensors in any order. So a thread for each
file reads ahead, and the pieces wait in memory until both the model and the hash have taken them.
Hashing is slower than a fast disk, so the hash has a second thread, which the model never awaits.
"""

import errno
import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from queue import Queue

import numpy as np
from numpy.typing import NDArray

from octavo_common import weights

Piece = NDArray[np.uint8]  # numpy asks for huge pages, which take far less time to fault in

_PIECE_BYTES = 16 << 20
_FILES_AHEAD = 8  # counting the one that the model is reading


@dataclass
class _File:
    """One file's progress."""

    path: Path
    sha256: Future[str] = field(default_factory=Future)
    is_started: bool = False
    num_read: int = 0  # pieces
    # By index: each held piece, and how many of its bytes the model and the hash have yet to take.
    held: dict[int, tuple[Piece, int]] = field(default_factory=dict)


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

    def take(self, path: Path, start: int, size: int) -> tuple[int, Piece | None]:
        """Returns how many of `size` bytes from `start` lie in one piece, and the bytes if held."""
        index = self._indices[path]
        self._start(self._files[index : index + _FILES_AHEAD])
        file = self._files[index]
        number, offset = divmod(start, _PIECE_BYTES)
        count = min(size, _PIECE_BYTES - offset)
        with self._changed:
            if self._holds:
                self._changed.wait_for(lambda: file.num_read > number or file.sha256.done())
            piece = self._release(file, number, count)
        if piece is None or len(piece) < offset + count:
            return count, None
        return count, piece[offset : offset + count]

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
                threading.Thread(target=self._read, args=(file,), daemon=True).start()

    def _read(self, file: _File) -> None:
        unhashed: Queue[Piece | Exception | None] = Queue()
        threading.Thread(target=self._hash, args=(file, unhashed), daemon=True).start()
        try:
            with file.path.open("rb") as stream:
                while count := stream.readinto((piece := np.empty(_PIECE_BYTES, np.uint8)).data):
                    if self._is_closed:
                        raise OSError(errno.ECANCELED, "its checkpoint is closed", str(file.path))
                    is_held = self._hold(file, piece[:count])
                    unhashed.put(piece[:count])
                    if not is_held:  # so that pieces outside the room do not pile up
                        unhashed.join()
            unhashed.put(None)
        except (OSError, MemoryError) as error:
            unhashed.put(error)

    def _hash(self, file: _File, unhashed: Queue[Piece | Exception | None]) -> None:
        digest = hashlib.sha256()
        number = 0
        while isinstance(piece := unhashed.get(), np.ndarray):
            digest.update(piece.data)
            self._release(file, number, len(piece))
            number += 1
            unhashed.task_done()
        if piece is None:
            file.sha256.set_result(digest.hexdigest())
        else:
            file.sha256.set_exception(piece)
        with self._changed:
            self._changed.notify_all()

    def _hold(self, file: _File, piece: Piece) -> bool:
        with self._changed:
            if is_held := self._room >= len(piece) and not self._is_closed:
                self._room -= len(piece)
                file.held[file.num_read] = piece, 2 * len(piece)
            file.num_read += 1
            self._changed.notify_all()
        return is_held

    def _release(self, file: _File, number: int, count: int) -> Piece | None:
        """Marks `count` of a piece's bytes as taken. Returns the piece, if it was held."""
        with self._changed:
            if number not in file.held:
                return None
            piece, untaken = file.held.pop(number)
            if untaken > count:
                file.held[number] = piece, untaken - count
            else:
                self._room += len(piece)
            return piece

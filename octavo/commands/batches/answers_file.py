"""The file that `--output` names. It is a stored format: docs/batches.md describes it."""

import fcntl
import hashlib
import json
import os
import shutil
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from octavo.commands import json_lines
from octavo_common.errors import FatalError

Record = dict[str, Any]

_RECORD_START = '{"line": '


def request_hash(value: Any, flags: dict[str, Any]) -> str:
    """Identifies an input line under the flags that were set. Later releases must give the same.

    Spacing does not count, and nor does the order of the line's own keys.
    """
    line = dict(sorted(value.items())) if isinstance(value, dict) else value
    stated = {name: each for name, each in sorted(flags.items()) if each not in (None, [])}
    text = json.dumps([line, stated], separators=(",", ":"), default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class AnswersFile:
    """A batch's records, one to a line. Each is appended as it comes, so a kill loses none.

    The file is locked while it is open, and is only ever rewritten by renaming a whole new one.
    """

    def __init__(self, path: Path, hashes: dict[int, str]) -> None:
        """Keeps the answers to the input's lines, whose `hashes` are given by line number."""
        self._name = path
        self._path = path.resolve()
        self.records: dict[int, str] = {}  # as JSON, by the input's line number
        self.roots: set[str] = set()  # the models that gave the answers found
        self.adapters: set[tuple[str, str]] = set()  # likewise: names, and their digests' starts
        with self._naming_the_file():
            if path.exists() and not path.is_file():
                raise FatalError(
                    f"--output {path} is not a file; leave it out to print the answers"
                )
            self._file = self._locked(self._path)
        self._keep_answers(hashes)
        self.rewrite()

    def add(self, record: Record) -> None:
        self.records[record["line"]] = text = json.dumps(record)
        with self._naming_the_file():
            self._file.write(text + "\n")
            self._file.flush()

    def rewrite(self) -> None:
        """Puts the records in the input's order."""
        draft = self._path.with_name(f".{self._path.name}.new")
        with self._naming_the_file():
            file = self._locked(draft)
            file.truncate(0)
            file.writelines(self.records[number] + "\n" for number in sorted(self.records))
            file.flush()
            os.fsync(file.fileno())
            shutil.copymode(self._path, draft)
            draft.replace(self._path)
            self._file.close()
            self._file = file

    def close(self) -> None:
        with self._naming_the_file():
            self._file.close()

    def _keep_answers(self, hashes: dict[int, str]) -> None:
        """An answer follows its line if that has moved. An error is dropped, to be retried."""
        unanswered: dict[str, deque[int]] = defaultdict(deque)
        for number, each in hashes.items():
            unanswered[each].append(number)
        answers = sorted((r for r in self._read() if "error" not in r), key=lambda r: r["line"])
        # Of equal lines, each keeps its own answer if it has not moved.
        answers.sort(key=lambda record: hashes.get(record["line"]) != record["request_hash"])
        stale = []
        for record in answers:
            if numbers := unanswered[record["request_hash"]]:
                number = record["line"] if record["line"] in numbers else numbers[0]
                numbers.remove(number)
                self.records[number] = json.dumps(record | {"line": number})
                self.roots.add(str(record.get("root")))
                _, has_adapter, digest = str(record.get("fingerprint")).rpartition("-")
                if has_adapter:
                    self.adapters.add((str(record.get("model")), digest))
            else:
                stale.append(record["line"])
        if stale:
            raise FatalError(
                f"the input or the flags have changed: {len(stale)} of the answers in {self._name} "
                f'belong to no line now, first that with "line": {stale[0]}. '
                "Remove those answers, or give another --output"
            )

    def _read(self) -> Iterator[Record]:
        text = json_lines.read_text(self._path).rstrip("\0 \r\n")  # a power cut can leave zeros
        last = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
        if _is_torn(last):
            text = text.removesuffix(last)
        for number, record in json_lines.parse(text):
            match record:
                case {"line": int(), "request_hash": str()}:
                    yield record
                case _:
                    raise FatalError(
                        f"{self._name}, line {number}: this is not a record that --output wrote. "
                        "Remove the line, or give another --output"
                    )

    def _locked(self, path: Path) -> IO[str]:
        file = path.open("a", encoding="ascii")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # it was just rewritten
                raise BlockingIOError
        except BlockingIOError:
            file.close()
            raise FatalError(f"another run is writing {self._name}") from None
        return file

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FatalError(f"cannot write {self._name}: {error.strerror}") from error


def _is_torn(line: str) -> bool:
    """Whether it is the start of a record, and holds no whole one."""
    try:
        json.JSONDecoder().raw_decode(line)
    except (ValueError, RecursionError):
        return line.startswith(_RECORD_START) or _RECORD_START.startswith(line)
    return False

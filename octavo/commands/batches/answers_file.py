"""The file that `--output` names. It is a stored format: docs/batches.md describes it."""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from octavo.commands import json_lines
from octavo.commands.batches.records import Record
from octavo_common.errors import FatalError

_RECORD_START = '{"line": '
_WHOLE = re.compile(r"(\d{1,18})(\.0)?")  # a table tool may have saved 1 as 1.0 or "1"


def request_hash(value: Any, flags: dict[str, Any]) -> str:
    """Hashes an input line and the flags that were set. Later releases must give the same hash.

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

    def __init__(self, path: Path) -> None:
        """Locks the file, and changes nothing in it until `begin`."""
        self._name = path
        self._path = path.resolve()
        self._records: dict[int, str] = {}  # as JSON, by the input's line number
        with self._naming_the_file():
            if path.exists() and not path.is_file():
                raise FatalError(
                    f"--output {path} is not a file; leave it out to print the answers"
                )
            self._file = self._locked(self._path)

    def answers_to(self, hashes: dict[int, str]) -> dict[int, Record]:
        """The file's answers, keyed like `hashes` by the input's line numbers.

        An answer follows its line if the line has moved. Errors are left out, to be retried.
        """
        kept: dict[int, Record] = {}
        moved = []
        for record in self._read():
            if record.get("error") is not None:
                continue
            # Among identical lines, each line that has not moved keeps its own answer.
            if (
                hashes.get(number := record["line"]) == record["request_hash"]
                and number not in kept
            ):
                kept[number] = record
            else:
                moved.append(record)
        unanswered: dict[str, deque[int]] = defaultdict(deque)
        for number, each in hashes.items():
            if number not in kept:
                unanswered[each].append(number)
        stale = []
        for record in sorted(moved, key=lambda record: record["line"]):
            if numbers := unanswered[record["request_hash"]]:
                number = numbers.popleft()
                kept[number] = record | {"line": number}
            else:
                stale.append(record["line"])
        if stale:
            raise FatalError(
                f"the input or the flags have changed: {len(stale)} of the answers in {self._name} "
                f'belong to no line now, first that with "line": {stale[0]}. '
                "Remove those answers, or give another --output"
            )
        return kept

    def begin(self, kept: Iterable[Record]) -> None:
        """Leaves only these records in the file."""
        self._records = {record["line"]: json.dumps(record) for record in kept}
        self.rewrite()

    def add(self, record: Record) -> None:
        self._records[record["line"]] = text = json.dumps(record)
        with self._naming_the_file():
            self._file.write(text + "\n")
            self._file.flush()

    def rewrite(self) -> None:
        """Puts the records in the input's order."""
        draft = self._path.with_name(f".{self._path.name}.new")
        with self._naming_the_file():
            file = self._locked(draft)
            try:
                file.truncate(0)
                file.writelines(self._records[number] + "\n" for number in sorted(self._records))
                file.flush()
                os.fsync(file.fileno())
                shutil.copymode(self._path, draft)
                draft.replace(self._path)
            except BaseException:
                draft.unlink(missing_ok=True)
                with suppress(OSError):  # closing tries the failed write again
                    file.close()
                raise
            self._file.close()
            self._file = file

    def close(self) -> None:
        with self._naming_the_file():
            self._file.close()

    def _read(self) -> Iterator[Record]:
        text = json_lines.read_text(self._path).rstrip("\0 \r\n")  # a power cut can leave zeros
        last = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
        if _is_torn(last):
            text = text.removesuffix(last)
        for number, record in json_lines.parse(text):
            match record:
                case {"line": line, "request_hash": str()} if whole := _WHOLE.fullmatch(str(line)):
                    yield record | {"line": int(whole[1])}
                case _:
                    cause = f", since it {record}" if isinstance(record, ValueError) else ""
                    raise FatalError(
                        f"{self._name}, line {number}: this is not a record that --output wrote"
                        f"{cause}. Mend or remove the line, or give another --output"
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
    """Whether the line is the start of a record that was cut off, and holds no whole record."""
    try:
        json.JSONDecoder().raw_decode(line)
    except (ValueError, RecursionError) as error:
        # A cut line fails to parse at its end or in an open string. An edited one fails earlier.
        is_early = getattr(error, "pos", 0) < len(line) and "Unterminated" not in str(error)
        is_edited = is_early and line.endswith("}")
        return not is_edited and (line.startswith(_RECORD_START) or _RECORD_START.startswith(line))
    return False

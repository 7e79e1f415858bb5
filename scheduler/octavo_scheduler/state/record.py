"""state.json, the record of the admin service's changes. It is a stored format."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from octavo_common.errors import FatalError

FORMAT = 1


@dataclass(frozen=True)
class AdapterChange:
    """The last load or unload of one name."""

    source: str | None  # the path that was loaded; None after an unload
    files: str | None  # the digest of the copied files; None after an unload
    command_line: str | None  # the path that --lora-modules then gave that name, if any


@dataclass(frozen=True)
class ModelRecord:
    """The changes that were made while one model was served."""

    adapters: dict[str, AdapterChange]  # by name


@dataclass(frozen=True)
class Record:
    """The whole file."""

    models: dict[str, ModelRecord]  # by source
    drained_workers: list[str] = field(default_factory=list)  # their processes' random names

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT} | asdict(self), indent=2).encode() + b"\n"


def read(file: Path) -> Record:
    """Raises FatalError. A damaged record stops the start, or old weights would come back."""
    if not file.exists():
        return Record({})
    from pydantic import TypeAdapter, ValidationError  # slow, and most starts have no record

    try:
        stored = json.loads(file.read_bytes())
        if (version := stored["format"]) != FORMAT:
            raise FatalError(f"{file} has format {version!r}, and this release reads {FORMAT}")
        return TypeAdapter(Record).validate_python(stored)
    except OSError as error:
        raise FatalError(f"cannot read {file}: {error.strerror}") from error
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].lower()}"
    except (KeyError, TypeError):
        cause = "it has no format"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise FatalError(f"{file} is damaged ({cause}): repair it, or delete it to start afresh")

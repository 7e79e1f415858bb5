"""Reads JSON Lines files, allowing a byte-order mark, CRLF and blank lines."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from octavo_common.errors import FatalError


def read_text(file: Path) -> str:
    """Reads a file, or stdin for "-", in UTF-8, UTF-16 or UTF-32.

    Invalid UTF-8 bytes become lone surrogates, so that only their own line fails to parse.
    """
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
        return data.decode(json.detect_encoding(data), errors="surrogateescape")
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from error


def parse(text: str) -> list[tuple[int, Any]]:
    """Returns (line number, value) for each non-blank line. A bad line's value is a ValueError.

    If the whole text is one JSON list, its items count as the lines.
    """
    if text.lstrip().startswith("[") and isinstance(whole := value_of(text), list):
        return list(enumerate(whole, 1))
    # Not splitlines, which also splits at characters that a JSON string may hold.
    lines = (line.lstrip("\ufeff").strip() for line in re.split("\r\n|\r|\n", text))
    return [(number, value_of(line)) for number, line in enumerate(lines, 1) if line]


def value_of(line: str) -> Any:
    """Parses JSON. On failure it returns a ValueError, and does not raise it."""
    try:
        return json.loads(line.encode())
    except UnicodeError:
        return ValueError("is not UTF-8: save the file as UTF-8")
    except json.JSONDecodeError as error:
        return ValueError(f"is not JSON: {error.msg} (character {error.pos + 1})")
    except (ValueError, RecursionError) as error:
        return ValueError(f"is not JSON: {error}")

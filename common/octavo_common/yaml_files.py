"""Reads a YAML file of settings. Values stay text, since YAML would make the key 0123 into 83."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from octavo_common.errors import FatalError, first_line

_NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """Also reads 1e6 as a number, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), list("-0123456789")
)


def root_of(file: Path, flag: str) -> yaml.Node:
    """Parses the file. Raises FatalError, which quotes nothing, since the file may hold keys.

    An empty file is refused: a secret that failed to mount must not leave a server open.
    """
    try:
        root: yaml.Node | None = yaml.compose(file.read_bytes(), _Loader)
    except OSError as error:
        raise FatalError(f"cannot read {flag} {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub("(alias|handle) '.*", r"\1", str(error.problem))
        raise FatalError(f"{file}, line {line}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise FatalError(f"{file} is not valid YAML: {first_line(error)}") from None
    if root is None or is_null(root) or not root.value:
        raise FatalError(f"{flag} {file} is empty")
    return root


def as_json(node: yaml.Node) -> str:
    """The node as JSON text, with numbers and booleans parsed."""
    try:
        return json.dumps(_Loader("").construct_document(node), default=str)
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise FatalError(f"cannot be made into JSON: {first_line(error)}") from None


def is_null(node: yaml.Node) -> bool:
    return bool(node.tag == _NULL)


def settings_of(mapping: yaml.MappingNode) -> Iterator[tuple[int, str, yaml.Node]]:
    """Each setting's line, its name in lower case with dashes, and its value."""
    for key, value in mapping.value:
        name = str(key.value).strip().lstrip("-").lower().replace("_", "-")
        yield key.start_mark.line + 1, name[:100], value

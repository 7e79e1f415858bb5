"""`--config`: a server's options from a YAML file, as vLLM has them."""

from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer
import yaml

from octavo.commands import vllm_flags
from octavo_common import yaml_files
from octavo_common.errors import FatalError

_SERVER_COMMANDS = ("serve", "scheduler", "worker")


def apply(context: typer.Context, file: Path | None) -> Path | None:
    """Makes the file's values the command's defaults, so that flags and variables win over them.

    The file may hold the options of any server command, so one file can serve a whole fleet.
    """
    if not file:
        return None
    commands = context.find_root().command.commands  # type: ignore[attr-defined]
    parameters = {
        flag.lstrip("-").lower(): parameter
        for name in _SERVER_COMMANDS
        for parameter in commands[name].params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if parameter.name not in ("config", "supervised")
    }
    values: dict[str, Any] = {}
    for line, name, node in _entries(file):
        try:
            if vllm_flags.is_ignored(name, "" if yaml_files.is_null(node) else str(node.value)):
                continue
            if not (parameter := parameters.get(name)):
                near = get_close_matches(name, parameters, 1)
                raise FatalError(
                    "is not an option" + (f"; did you mean {near[0]}?" if near else "")
                )
            if parameter.name in values:
                raise FatalError("is given twice")
            values[parameter.name] = _value(context, parameter, name, node)
        except (FatalError, typer.BadParameter) as error:
            raise FatalError(f"{file}, line {line}: {name}: {error}") from None
    context.default_map = {name: value for name, value in values.items() if value is not None}
    return file


def _entries(file: Path) -> Iterator[tuple[int, str, yaml.Node]]:
    root = yaml_files.root_of(file, "--config")
    if not isinstance(root, yaml.MappingNode):
        raise FatalError(f"{file} must hold lines such as `port: 8000`")
    return yaml_files.settings_of(root)


def _value(context: typer.Context, parameter: Any, name: str, node: yaml.Node) -> Any:
    """The value as typer takes it, or None if it is empty."""
    if parameter.metavar == "JSON" and isinstance(node, yaml.MappingNode):
        node = yaml.ScalarNode("tag:yaml.org,2002:str", yaml_files.as_json(node))
    is_list = parameter.multiple and isinstance(node, yaml.SequenceNode)
    items = node.value if is_list else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise FatalError(f"takes {'a value or a list' if parameter.multiple else 'one value'}")
    texts = [item.value for item in items if not yaml_files.is_null(item) and item.value]
    if not texts and parameter.name in ("api_key", "admin_key", "keys_file"):
        raise FatalError("is empty, which would leave the server open")
    if not texts:
        return None
    value = texts if parameter.multiple else texts[0]
    checked = parameter.process_value(context, value)  # here, so that an error names the line
    return not checked if f"--{name}" in parameter.secondary_opts else value

"""What a server command logs as it starts: its settings, and any variable that it will not read."""

import os
import re
from dataclasses import fields
from difflib import get_close_matches
from importlib import metadata
from typing import Any

import structlog
import typer

from octavo_common.options import environment_name

log = structlog.get_logger()

_PREFIX = environment_name("")


def announce(context: typer.Context, *configs: Any, **others: object) -> None:
    """Logs the version and every option. Of a secret, it says only whether it is set."""
    settings = {
        field.name: "(set)" if value and field.metadata.get("secret") else _shown(value)
        for config in configs
        for field in fields(config)
        for value in [getattr(config, field.name)]
    }
    log.info("starting", version=metadata.version("octavo"), settings=settings | others)
    _warn_of_unknown_variables(context)


def _warn_of_unknown_variables(context: typer.Context) -> None:
    """A mistyped variable would otherwise go unnoticed, and might leave a server without a key."""
    commands = context.find_root().command.commands.values()  # type: ignore[attr-defined]
    known = {parameter.envvar for command in commands for parameter in command.params}
    options = [name.removeprefix(_PREFIX) for name in known if name]
    for name in sorted(os.environ.keys() - known):
        if name.upper().startswith(_PREFIX) or name == "VLLM_API_KEY":
            near = get_close_matches(name.upper().partition("_")[2], options, 1)
            guess = {"did_you_mean": _PREFIX + near[0]} if near else {}
            log.warning("ignoring an unknown variable", variable=name, **guess)


def _shown(value: object) -> object:
    if isinstance(value, str | os.PathLike):
        return re.sub("((?<=//)|^[^/]*:)[^/]*@", "(hidden)@", str(value))  # a URL's password
    return value

"""Checks a server's environment, where a mistyped name would otherwise go unnoticed."""

import os
import re
from difflib import get_close_matches

import structlog
import typer

from octavo_common.errors import FatalError
from octavo_common.options import environment_name
from octavo_scheduler.config import API_KEY_VARIABLES

log = structlog.get_logger()

_PREFIX = environment_name("")
# Variables that can restrict access. An empty value would count as unset, and open the server.
_GUARDS = [*API_KEY_VARIABLES, *map(environment_name, ("admin_key", "keys_file", "config"))]
_GUARDED_WORDS = re.compile("KEY|TEAM|SECRET|PASS|AUTH|SSL|TLS|CERT|(?<!HF_)TOKEN(?!S|I[SZ])")


def check(context: typer.Context, also_known: set[str], *, has_api: bool) -> None:
    """Refuses to start if a mistyped or empty variable may have been meant to restrict access."""
    commands = context.find_root().command.commands.values()  # type: ignore[attr-defined]
    names = [each.envvar for command in commands for each in command.params if each.envvar]
    known = {each for name in names for each in ([name] if isinstance(name, str) else name)}
    for name in _GUARDS if has_api else ():
        if not os.environ.get(name, "unset").strip():
            raise FatalError(f"{name} is empty, which would leave the server open")
    options = [name.removeprefix(_PREFIX) for name in known if name.startswith(_PREFIX)]
    for name in sorted(os.environ.keys() - known - also_known):
        program, _, rest = re.sub("^OCTAVO[-_]?", _PREFIX, name.upper()).partition("_")
        if program == "OCTAVO":
            meant = _PREFIX + near[0] if (near := get_close_matches(rest, options, 1)) else None
        elif (program == "VLLM" or _is_like(program, "OCTAVO")) and _is_like(rest, "API_KEY"):
            meant = API_KEY_VARIABLES[0]
        else:
            continue
        if has_api and (meant in _GUARDS or _GUARDED_WORDS.search(rest)):
            advice = f"did you mean {meant}?" if meant else "unset it"
            raise FatalError(f"{name} is no option, and may be meant to close the server: {advice}")
        guess = {"did_you_mean": meant} if meant else {}
        log.warning("ignoring an unknown variable", variable=name, **guess)


def _is_like(word: str, other: str) -> bool:
    return bool(get_close_matches(word, [other], cutoff=0.8))

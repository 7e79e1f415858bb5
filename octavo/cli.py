"""The `octavo` command."""

import os
import signal
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer

from octavo.commands import admin, bench, chat, generate, serve, standard_output, vllm_flags
from octavo.commands.flags import expand_configs
from octavo.errors import Error
from octavo.outages import Outage
from octavo_common import processes
from octavo_common.errors import FatalError

app = typer.Typer(
    help="Octavo serves language models over gRPC and OpenAI's HTTP API.",
    add_completion=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),  # as vLLM allows
    },
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "serve": serve.serve,
    "scheduler": serve.run_scheduler,
    "worker": serve.run_worker,
    "generate": generate.generate,
    "chat": chat.chat,
    "status": admin.status,
    "drain": admin.drain,
    "load-adapter": admin.load_adapter,
    "unload-adapter": admin.unload_adapter,
    "bench": bench.bench,
}
for name, command in _COMMANDS.items():
    app.command(name)(expand_configs(command))


@app.callback(invoke_without_command=True)
def version(
    wanted: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if wanted:
        print(f"octavo {metadata.version('octavo')}")
        raise typer.Exit


def run(words: list[str]) -> Any:
    """Runs the command that `words` spell, and returns its exit status."""
    command, *arguments = words or ["--help"]
    if command in ("serve", "scheduler"):
        arguments = vllm_flags.translate(arguments)
    return app([command, *arguments], prog_name="octavo", standalone_mode=False)


def main() -> None:
    for stop in set(processes.stop_signals()) - {signal.SIGINT}:
        signal.signal(stop, signal.default_int_handler)  # so that they too run the clean-up
    # gRPC's own log lines are not JSON, are not rate-limited, and block when stderr is full.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        if any(0xD800 <= ord(c) < 0xE000 for c in "".join(sys.argv)):  # Python's mark for bad bytes
            raise FatalError("an argument is not valid UTF-8")
        with standard_output.checked():
            sys.exit(run(sys.argv[1:]))
    except (FatalError, Error) as error:
        print(f"octavo: {error}", file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL if isinstance(error, Outage) else 1)
    except typer.TyperException as error:
        print(f"octavo: {error.format_message()}", file=sys.stderr)
        sys.exit(2)

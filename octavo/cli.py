"""The `octavo` command. Heavy modules are imported only by the command that needs them."""

import asyncio
import os
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Annotated, Literal

import structlog
import typer

from octavo import children, launcher
from octavo.admin import Admin
from octavo.connection import TlsConfig, connect
from octavo.flags import expand_configs
from octavo.generate import print_answer
from octavo_common import logs
from octavo_common.errors import FatalError
from octavo_common.options import option
from octavo_common.protos import generation_pb2 as pb
from octavo_common.sockets import DEFAULT_WORKER_ADDRESS, LinkConfig
from octavo_scheduler.config import DEFAULT_MODEL, SchedulerConfig
from octavo_worker.config import WorkerConfig

app = typer.Typer(
    help="Octavo serves language models over gRPC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Supervised = Annotated[bool, typer.Option(hidden=True)]


@dataclass(frozen=True)
class LogConfig:
    log_level: Literal["debug", "info", "warning", "error"] = option("info", "The least to log.")


@dataclass(frozen=True)
class GenerateConfig:
    address: str | None = option(None, "A server's HOST:PORT. Unset: start a private one.")
    model: str | None = option(None, f"For a private server; unset is {DEFAULT_MODEL}.")
    max_tokens: int | None = option(None, "Unset: as far as there is room.", min=1, max=2**31 - 1)
    temperature: float | None = option(None, "0 is greedy. Unset: the model's default.")
    seed: int | None = option(None, "Repeats an answer.", min=-(2**63), max=2**63 - 1)
    api_key: str | None = option(None, "The server's key, if it asks for one.")
    raw: bool = option(False, "Continue the prompt as it is, without the chat template.")


@dataclass(frozen=True)
class AdminConfig:
    address: str = option("127.0.0.1:50051", "The server's HOST:PORT.")
    admin_key: str | None = option(None, "The server's admin key, if it asks for one.")


@app.callback(invoke_without_command=True)
def version(
    wanted: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if wanted:
        print(f"octavo {metadata.version('octavo')}")
        raise typer.Exit


@app.command()
@expand_configs
def serve(
    scheduler: SchedulerConfig,
    worker: WorkerConfig,
    link: LinkConfig,
    log: LogConfig,
    workers: Annotated[
        int, typer.Option(min=1, envvar="OCTAVO_WORKERS", help="How many local workers.")
    ] = 1,
) -> None:
    """Run a scheduler and local workers."""
    logs.configure("launcher", log.log_level)
    options = asdict(scheduler) | asdict(worker) | asdict(link) | asdict(log)
    options["workers_on_host"] = max(workers, worker.workers_on_host)
    with suppress(KeyboardInterrupt), launcher.launch(options, workers) as server:
        structlog.get_logger().info("ready", grpc=server.address, workers=workers)
        server.supervise()


@app.command("scheduler")
@expand_configs
def run_scheduler(
    scheduler: SchedulerConfig, link: LinkConfig, log: LogConfig, supervised: Supervised = False
) -> None:
    """Run the scheduler alone. Workers join it."""
    logs.configure("scheduler", log.log_level)
    if supervised:
        children.exit_with_launcher()
    # transformers imports torch wherever it finds it, which costs seconds and 200 MB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from octavo_scheduler.main import run

    asyncio.run(run(scheduler, link, children.report_to_launcher if supervised else lambda _: None))


@app.command("worker")
@expand_configs
def run_worker(
    worker: WorkerConfig,
    link: LinkConfig,
    log: LogConfig,
    scheduler: Annotated[
        str, typer.Option(envvar="OCTAVO_SCHEDULER", help="The scheduler's --worker-bind address.")
    ] = DEFAULT_WORKER_ADDRESS,
    supervised: Supervised = False,
) -> None:
    """Run one worker. It learns the model from the scheduler."""
    logs.configure("worker", log.log_level)
    if supervised:
        children.exit_with_launcher()
    with suppress(KeyboardInterrupt):
        from octavo_worker.main import run

        run(worker, scheduler, link)


@app.command()
@expand_configs
def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    options: GenerateConfig,
    security: TlsConfig,
) -> None:
    """Stream one answer."""
    request = pb.GenerateRequest(
        model=options.model if options.address and options.model else "",
        sampling=pb.Sampling(temperature=options.temperature, seed=options.seed),
        stopping=pb.Stopping(max_tokens=options.max_tokens),
    )
    with ExitStack() as stack:
        if not (address := options.address):
            model = options.model or DEFAULT_MODEL
            print(f"No --address given: starting a private server for {model}.", file=sys.stderr)
            server = stack.enter_context(launcher.launch(launcher.private_options(model)))
            print(f"Running on the {server.backend} back end.", file=sys.stderr)
            address = server.address
        with connect(address, security if options.address else None) as channel:
            print_answer(channel, options.api_key, prompt, request, raw=options.raw)


@app.command()
@expand_configs
def status(
    options: AdminConfig,
    security: TlsConfig,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON.")] = False,
) -> None:
    """Show the queue and the workers."""
    with suppress(KeyboardInterrupt), connect(options.address, security) as channel:
        Admin(channel, options.admin_key).show_status(as_json=as_json, watch=watch)


@app.command()
@expand_configs
def drain(
    worker: Annotated[str, typer.Argument(metavar="ID", help="As `octavo status` shows it.")],
    options: AdminConfig,
    security: TlsConfig,
) -> None:
    """Move a worker's requests to the others, and have it exit."""
    with connect(options.address, security) as channel:
        Admin(channel, options.admin_key).drain(worker)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # both unwind, and so clean up
    try:
        if any(
            0xD800 <= ord(c) < 0xE000 for c in "".join(sys.argv)
        ):  # Python's mark for such bytes
            raise FatalError("an argument is not valid UTF-8")
        app(prog_name="octavo")
    except FatalError as error:
        sys.exit(f"octavo: {error}")

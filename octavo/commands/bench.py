"""`octavo bench`: load-tests a server, and reports its throughput and latencies."""

import asyncio
import json
import os
import random
import sys
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console

from octavo.bench import sharegpt
from octavo.bench.loads import LOADS, Job
from octavo.commands.target import TargetConfig, address_of
from octavo_common.errors import FatalError
from octavo_common.options import option

if TYPE_CHECKING:
    from octavo.bench.driver import Trace
    from octavo.bench.servers import Server

_SHAREGPT_REQUESTS = 100


@dataclass(frozen=True)
class BenchConfig:
    """The options of `octavo bench`."""

    url: str | None = option(
        None, "The base URL of an OpenAI-compatible server, such as http://127.0.0.1:8000/v1."
    )
    load: Literal["single", "chat", "prefill", "prefix"] = option(
        "chat", "The built-in workload to send."
    )
    sharegpt: Path | None = option(
        None, "Take the workload from this ShareGPT file, instead of --load."
    )
    tokenizer: str | None = option(
        None, "The tokenizer for --sharegpt with --url. Unset: the served model's."
    )
    requests: int | None = option(
        None,
        f"How many requests to send. Unset: all of --load, or {_SHAREGPT_REQUESTS} of --sharegpt.",
        min=1,
    )
    prompt_tokens: int | None = option(
        None, "Override the prompt lengths of --load. A shared prefix is added to this.", min=1
    )
    output_tokens: int | None = option(None, "Override the workload's output lengths.", min=1)
    rate: float | None = option(
        None,
        "Requests per second, with Poisson arrivals. Unset: send all at once.",
        min=1e-6,
        max=1e9,
    )
    temperature: float = option(0.0, "The sampling temperature. 0 is greedy.")
    top_p: float = option(
        1.0, "Sample from the likeliest tokens whose probabilities add up to this."
    )
    seed: int | None = option(
        None, "The workload's random seed. A run with the same seed may hit the prefix cache."
    )
    stream: bool = option(
        True, "Stream the answers, to measure time to first token and inter-token latency."
    )
    timeout: float = option(1800.0, "Seconds until a request counts as failed.", min=0.001, max=1e9)
    plot: Path | None = option(None, "Plot the latencies to this .png, .svg or .pdf file.")


def bench(
    config: BenchConfig,
    target: TargetConfig,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Load-test an Octavo or OpenAI-compatible server for throughput and latency."""
    from octavo.bench import report, servers  # aiohttp would slow every other command's start

    _check(config, target)
    texts = sharegpt.read(config.sharegpt) if config.sharegpt else None
    with ExitStack() as stack:
        key = target.api_key
        if config.url:
            server = servers.openai(config.url, key, target.ca_file, target.model, config.tokenizer)
        else:
            # Greedy answers to random prompts loop, which would flatter speculation.
            options = {} if config.sharegpt else {"speculation": "off"}
            address = stack.enter_context(address_of(target, **options))
            server = servers.octavo(address, key, target, target.address and target.model)
        model, traces = asyncio.run(_run(server, config, texts))

    load = str(config.sharegpt or config.load)
    summary = {"model": model, "load": load, "rate": config.rate} | report.summarise(traces)
    if as_json:
        print(json.dumps(summary))
    elif summary["requests"]:
        totals, latencies = report.tables(summary)
        Console().print(totals, "", latencies)
    if summary["cut_short"]:
        print(f"{summary['cut_short']} answers ended before their length.", file=sys.stderr)
    if config.plot and summary["requests"]:
        try:
            report.plot(traces, f"{model}: {load}", config.plot)
        except OSError as error:
            raise FatalError(f"cannot write {config.plot}: {error.strerror}") from error
    if errors := [trace.error for trace in traces if trace.error]:
        raise FatalError(f"{len(errors)} of {len(traces)} requests failed; the first: {errors[0]}")


def _check(config: BenchConfig, target: TargetConfig) -> None:
    """Rejects bad options up front, so that a long run is not wasted."""
    if config.url and target.address not in (None, os.environ.get("OCTAVO_ADDRESS")):
        raise FatalError("give --url or --address, but not both")
    if config.sharegpt and config.prompt_tokens:
        raise FatalError("--prompt-tokens is for the built-in loads, not for --sharegpt")
    if config.plot:
        if not find_spec("matplotlib"):
            raise FatalError("--plot needs matplotlib: pip install matplotlib")
        if config.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise FatalError(f"--plot must end in .png, .svg or .pdf, and is {config.plot}")
        if not config.plot.parent.is_dir():
            raise FatalError(f"--plot: there is no folder {config.plot.parent}")


async def _run(
    connection: AbstractAsyncContextManager["Server"],
    config: BenchConfig,
    texts: list[tuple[str, str]] | None,
) -> tuple[str, list["Trace"]]:
    """Builds the jobs, warms the server up, and sends them. Returns the model name and traces."""
    from octavo.bench.driver import drive, poisson_arrivals

    rng = random.Random(config.seed)
    settings = {"temperature": config.temperature, "top_p": config.top_p}
    async with connection as server:
        if texts:
            jobs = await _jobs_from(texts, server, config, rng)
        else:
            load = LOADS[config.load]
            lengths = [
                (config.prompt_tokens or prompt, config.output_tokens or output)
                for prompt, output in load.lengths
            ]
            jobs = replace(load, lengths=lengths).jobs(rng, config.requests, server.vocab_size)
        # The warm-up is too short for a prefix cache to keep. If it fails, the run stops early.
        warm_up = [Job(jobs[0].prompt[-4:], 2)]
        (first,) = await drive(
            server, warm_up, None, settings, stream=False, timeout=config.timeout
        )
        if first.error:
            raise FatalError(first.error)
        arrivals = poisson_arrivals(len(jobs), config.rate, rng) if config.rate else None
        traces = await drive(
            server,
            jobs,
            arrivals,
            settings,
            stream=config.stream,
            progress=sys.stderr.isatty(),
            timeout=config.timeout,
        )
        return server.model, traces


async def _jobs_from(
    texts: list[tuple[str, str]], server: "Server", config: BenchConfig, rng: random.Random
) -> list[Job]:
    """Samples jobs from (question, answer) pairs. The answer's length sets the output length."""
    jobs: list[Job] = []
    wanted = config.requests or _SHAREGPT_REQUESTS
    num_too_long = 0
    for question, answer in rng.sample(texts, len(texts)):
        length = config.output_tokens or max(1, len(await server.tokenize(answer)))
        job = Job(await server.tokenize(question), length)
        if server.max_len and len(job.prompt) + length > server.max_len:
            num_too_long += 1
        else:
            jobs.append(job)
        if len(jobs) == wanted:
            break
    if num_too_long:
        print(f"Skipped {num_too_long} conversations too long for the context.", file=sys.stderr)
    if len(jobs) < (config.requests or 1):
        raise FatalError(f"{config.sharegpt} has only {len(jobs)} conversations that can be used")
    return jobs

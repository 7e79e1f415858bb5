"""Octavo and its peers, each as a function that runs a load and gives its seconds."""

import asyncio
import json
import random
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from pathlib import Path

from benchmarks.hardware import CORES
from octavo import launcher
from octavo.bench import servers
from octavo.bench.driver import Trace, drive
from octavo.bench.loads import Job, Load

Engine = Callable[[Sequence[Job]], float]

PEERS = Path(__file__).parents[1] / "build/peers"
WARM_UP = [Job(list(range(1000 + i, 1040)), 8) for i in range(4)]
STATIC_BATCH = 8
GGUF_TYPES = ("Q8_0", "Q4_0", "Q4_K_M")  # the quantised ones that peers/setup.sh makes
GGUF_FILES = ("BF16", *GGUF_TYPES, "MXFP4_MOE")  # the last is only of peers/random_models.py


def run(
    connection: AbstractAsyncContextManager[servers.Server],
    jobs: Sequence[Job],
    arrivals: Sequence[float] | None = None,
    *,
    stream: bool = False,
    **settings: float,
) -> list[Trace]:
    """As `octavo bench` does. Every request must get all of its tokens."""

    async def connected() -> list[Trace]:
        async with connection as server:
            return await drive(server, jobs, arrivals, settings, stream=stream)

    traces = asyncio.run(connected())
    for trace in traces:
        assert trace.output_tokens == trace.max_tokens, trace
    return traces


def seconds_of(traces: Sequence[Trace]) -> float:
    return max(trace.ended for trace in traces)


@contextmanager
def serving(model: str, workers: int = 1, **options: object) -> Iterator[str]:
    """The address of a warm Octavo. Speculation is off, since random prompts would flatter it."""
    defaults = launcher.private_options(model) | {"speculation": "off"}
    with launcher.launch(defaults | options, workers) as server:
        assert server.backend != "reference"
        run(servers.octavo(server.address), WARM_UP)
        yield server.address


def octavo(address: str, **settings: float) -> Engine:
    return lambda jobs: seconds_of(run(servers.octavo(address), jobs, **settings))


def rates_in_turn(load: Load, *addresses: str) -> list[float]:
    """Each Octavo's output tokens a second: the median of three runs."""
    rng = random.Random()
    tokens = sum(output for _, output in load.lengths)
    runs = [[octavo(address)(load.jobs(rng)) for address in addresses] for _ in range(3)]
    return [tokens / statistics.median(seconds) for seconds in zip(*runs, strict=True)]


@contextmanager
def openvino(model: str, precision: str) -> Iterator[Engine]:
    """In its own process, but timed within it, so it pays for no network.

    `precision` is `default` or `float32`, with 16-bit weights, or `int8` or `int4`.
    """
    script = Path(__file__).parent / "peers/run_openvino.py"
    folder = _converted(model, f".{precision}" if precision.startswith("int") else "")
    command = [PEERS / "venv/bin/python", script, folder, precision]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        print(f"OpenVINO, {precision}: {process.stdout.readline().decode().strip()}")

        def engine(jobs: Sequence[Job]) -> float:
            process.stdin.write(json.dumps(jobs).encode() + b"\n")
            process.stdin.flush()
            return float(process.stdout.readline())

        engine(WARM_UP)
        yield engine


@contextmanager
def llama_cpp(model: str, weights: str, load: Load) -> Iterator[Engine]:
    """`weights` is one of the GGUF types that peers/setup.sh makes."""
    with llama_server(gguf_file(model, weights), len(load.lengths)) as url:

        def engine(jobs: Sequence[Job]) -> float:
            return seconds_of(run(servers.openai(url), jobs))

        engine(WARM_UP)
        yield engine


@contextmanager
def llama_server(file: Path, slots: int, *options: object) -> Iterator[str]:
    """The URL of a running llama.cpp."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [PEERS / "llama/bin/llama-server", "-m", file, *map(str, options)]
    command += f"--port {port} -t {CORES} -fa on -np {slots}".split()
    command += ["-kvu", "-c", "32768"] if slots > 1 else []
    if ".Q" in file.name and "amx_int8" in Path("/proc/cpuinfo").read_text():
        command.append("--no-repack")  # built by GCC 12, it crashes on weights repacked for AMX
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _answers(f"{url}/health"):
                assert process.poll() is None, "llama-server exited"
                time.sleep(0.1)
            yield url
        finally:
            process.terminate()


def transformers(model: str) -> Engine:
    """Static batches: each is padded to its longest prompt and runs to its longest answer."""
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def engine(jobs: Sequence[Job]) -> float:
        start = time.perf_counter()
        for first in range(0, len(jobs), STATIC_BATCH):
            batch = jobs[first : first + STATIC_BATCH]
            prompts = [torch.tensor(job.prompt) for job in batch]
            ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
            loaded.generate(
                ids,
                attention_mask=ids > 0,
                max_new_tokens=max(job.max_tokens for job in batch),
                do_sample=False,
                eos_token_id=None,
                pad_token_id=0,
            )
        return time.perf_counter() - start

    engine(WARM_UP)
    return engine


def gguf_file(model: str, weights: str) -> Path:
    return _converted(model, f".{weights}.gguf")


def _converted(model: str, suffix: str) -> Path:
    if not (path := PEERS / (model.rpartition("/")[2] + suffix)).exists():
        raise SystemExit(f"{path} is missing: run benchmarks/peers/setup.sh build/peers {model}")
    return path


def _answers(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False

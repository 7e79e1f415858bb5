#!/usr/bin/env python3
"""Installs Octavo from this folder, checks it on this host's GPU, and then measures it.

It downloads nothing, and changes none of the host's packages. All that it prints is also added to
the report, line by line. If a stage fails or passes its time limit, the other stages still run.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

HERE = Path(__file__).resolve().parent
_GRACE_SECONDS = 15
LIMIT_SECONDS = 8 * 60 - _GRACE_SECONDS
_CORES = len(os.sched_getaffinity(0))
_SERVERS = ("bfloat16", "deterministic", "fp8", "int4", "small", "experts")  # of `serve`
_JOBS = min(8, _CORES)  # compiling kernels is most of a check's time
_PYTEST = "-m pytest -q -rfEs --tb=short -p no:cacheprovider --disable-warnings"
_KERNELS = "attention experts layers logit_edits non_finite_cache quantized_layers sampling"
_KERNELS += " recurrence rowwise triton_products"
_WORKER = "graphs staging memory tuning self_check"
_MODELS = "models/test_adapters models/test_families models/test_two_ranks worker/test_drafts "
_MODELS += "worker/test_runner quantization/test_gguf quantization/test_safetensors"

# Each stage's description, and Python's arguments for it.
STAGES = {
    "kernels": (
        "each kernel, against plain torch",
        f"{_PYTEST} -n {_JOBS} -k triton tests/backends/test_triton_layers.py "
        + " ".join(f"tests/backends/test_{name}.py" for name in _KERNELS.split()),
    ),
    "models": (
        "each model family and weight format, against transformers",
        f"{_PYTEST} -n {_JOBS} -k triton " + " ".join(f"tests/{n}.py" for n in _MODELS.split()),
    ),
    "served": (
        "each feature, through gRPC",
        f"{_PYTEST} -n {_JOBS} -v -v tests/gpu/test_served.py",
    ),
    "worker": (
        "graphs, the tuner, the check at the start, and the memory profile",
        f"{_PYTEST} " + " ".join(f"tests/gpu/test_{name}.py" for name in _WORKER.split()),
    ),
    "attention": ("attention beside torch's own", "-m benchmarks.gpu --only attention"),
    "recurrence": ("the gated delta rule beside its floor", "-m benchmarks.gpu --only recurrence"),
    "layers": ("products and experts beside torch's own", "-m benchmarks.gpu --only layers"),
    "steps": ("whole steps beside the card's ceilings", "-m benchmarks.gpu --only steps"),
    "serve": (
        f"whole servers; serve:NAME,NAME takes some of {', '.join(_SERVERS)}",
        "-m benchmarks.gpu --only serve",
    ),
    "sweep": ("other tiles and settings, and the best", "-m benchmarks.gpu --only sweep"),
}


class Report:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def add(self, line: str) -> None:
        print(line, file=self._file, flush=True)
        with suppress(OSError):  # nobody may be reading any more
            os.write(sys.stdout.fileno(), f"{line}\n".encode())


def run(arguments: list[str], environment: dict[str, str], report: Report, limit: float) -> str:
    """Runs Python, and returns how it ended. Also ends any process that the run left behind."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=HERE,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    copier = threading.Thread(
        target=lambda: [report.add(line.rstrip()) for line in process.stdout], daemon=True
    )
    copier.start()
    try:
        return "passed" if process.wait(limit) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then describes its failures so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        return "OUT OF TIME"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copier.join(5)


def install(site: Path, environment: dict[str, str], report: Report) -> bool:
    """Installs with the bundle's own pip, since the host may have none."""
    wheels = sorted(map(str, HERE.glob("wheels/*.whl")))
    if not (pips := list(HERE.glob("wheels/pip-*.whl"))):
        report.add(f"{HERE} has no wheels. `make gpu-bundle` writes the folder to run this from.")
        return False
    options = "--isolated install --quiet --no-index --no-deps --no-cache-dir"
    options += " --disable-pip-version-check --root-user-action=ignore --target"
    arguments = [f"{pips[0]}/pip", *options.split(), str(site), *wheels]
    if run(arguments, environment, report, LIMIT_SECONDS) == "passed":
        return True
    version = "{}.{}".format(*sys.version_info)
    report.add(f"For this Python, the bundle must be from `make gpu-bundle HOST_PYTHON={version}`.")
    return False


def servers_of(stage: str) -> list[str]:
    """The servers that a stage named `serve` or `serve:NAME,NAME` starts."""
    if stage.startswith("serve:"):
        return stage.removeprefix("serve:").split(",")
    return list(_SERVERS) if stage == "serve" else []


def parse_arguments() -> argparse.Namespace:
    stages = "\n".join(f"  {name:10} {purpose}" for name, (purpose, _) in STAGES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"stages:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all, in order")
    parser.add_argument("--report", type=Path, default="report.txt", help="default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at toy sizes")
    parser.add_argument(
        "--limit",
        type=float,
        default=LIMIT_SECONDS,
        help="seconds for a stage, or for each server of `serve`; default: %(default)s",
    )
    options = parser.parse_args()
    for name in options.stages:
        if unknown := [each for each in servers_of(name) if each not in _SERVERS]:
            parser.error(f"there is no server {unknown[0]!r}: choose from {', '.join(_SERVERS)}")
        if name not in STAGES and not servers_of(name):
            parser.error(f"there is no stage {name}: choose from {', '.join(STAGES)}")
    if not 0 < options.limit < float("inf"):
        parser.error("--limit must be a number of seconds above 0")
    return options


def run_stages(options: argparse.Namespace, site: Path, report: Report) -> bool:
    # The host's own settings for Octavo or Triton would change what is checked.
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("OCTAVO_", "TRITON_INT"))
    }
    paths = [str(site), *[str(HERE / "rehearsal")] * options.rehearse]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    rehearsal = ["--rehearse"] * options.rehearse
    if options.rehearse:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    kind = (
        "A rehearsal on the CPU, in float16 and at toy sizes" if options.rehearse else "A GPU run"
    )
    report.add(f"# {kind}, {time.strftime('%Y-%m-%d %H:%M')}")
    if not install(site, environment, report):
        return False
    if run(["check_host.py", *rehearsal], environment, report, LIMIT_SECONDS) != "passed":
        return False

    outcomes = []
    for name in options.stages or STAGES:
        purpose, text = STAGES[name.partition(":")[0]]
        if servers := servers_of(name):
            text += f" --servers {' '.join(servers)}"
        limit = options.limit * max(1, len(servers))
        report.add(f"\n## {name}: {purpose}")
        toy = ["--toy"] * (options.rehearse and "benchmarks.gpu" in text)
        began = time.monotonic()
        # Jobs share the cores. A stage of one process tunes on all of them, as a worker does.
        threads = {"OMP_NUM_THREADS": str(_CORES // _JOBS)} if "-n" in text.split() else {}
        outcome = run([*text.split(), *toy], environment | threads, report, limit)
        outcomes.append((outcome, f"{name}: {outcome} after {time.monotonic() - began:.0f} s"))
        report.add(outcomes[-1][1])
    report.add("\n## Summary\n" + "\n".join(line for _, line in outcomes) + "\n")
    return all(outcome == "passed" for outcome, _ in outcomes)


def main() -> int:
    options = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that a stage's processes are ended too
        if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
            signal.signal(number, signal.default_int_handler)
    # A shell's background job ignores SIGINT, and the stages would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        file = options.report.open("a", encoding="utf-8")
    except OSError as error:
        sys.exit(f"cannot write --report {options.report}: {error.strerror}")
    with file, tempfile.TemporaryDirectory(prefix="octavo-bundle-") as site:
        try:
            return 0 if run_stages(options, Path(site), Report(file)) else 1
        except KeyboardInterrupt:
            Report(file).add("Interrupted.")
            return 130


if __name__ == "__main__":
    sys.exit(main())

"""Writes build/gpu-bundle: Octavo, its GPU checks and its benchmarks, for a host with no network.

The host brings Python, torch, Triton, transformers and pytest. All else comes as wheels, at the
versions that are installed here.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
BUNDLE = ROOT / "build/gpu-bundle"
MAX_BYTES = 48 << 20
# The packages that the host brings, and the dependencies that must match their versions.
ON_THE_HOST = {"torch", "triton", "transformers", "pytest"}
ON_THE_HOST |= {"numpy", "tokenizers", "safetensors", "huggingface-hub"}
FOR_THE_CHECKS = ["hypothesis", "peft", "pytest-timeout", "pytest-xdist", "pip"]


def needed(python_version: str) -> list[str]:
    """Pins of all that Octavo and its checks import, and that the host may lack."""
    found = {}
    waiting = [Requirement(name) for name in ("octavo", *FOR_THE_CHECKS)]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name in found or name in ON_THE_HOST:
            continue
        found[name] = metadata.version(name)
        for each in map(Requirement, metadata.requires(name) or []):
            host = [
                {"python_version": python_version, "extra": e} for e in ("", *requirement.extras)
            ]
            if not each.marker or any(map(each.marker.evaluate, host)):
                waiting.append(each)
    return [f"{name}=={version}" for name, version in found.items() if name != "octavo"]


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="the host's")
    options = parser.parse_args()
    shutil.rmtree(BUNDLE, ignore_errors=True)
    wheels = BUNDLE / "wheels"

    with tempfile.TemporaryDirectory() as folder:
        # Without the cpu back end, whose C++ would be built for this Python and not the host's.
        settings = ["-Cwheel.cmake=false", f"-Cbuild-dir={folder}", "--no-build-isolation"]
        pip("wheel", ROOT, "--no-deps", *settings, "--wheel-dir", wheels)
    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 32)]
    target = [*platforms, "--platform=manylinux2014_x86_64", "--only-binary=:all:"]
    target += ["--python-version", options.python_version]
    pip("download", "--no-deps", *target, "--dest", wheels, *needed(options.python_version))
    for name in ("tests", "benchmarks"):
        shutil.copytree(ROOT / name, BUNDLE / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", BUNDLE)  # for pytest's settings
    others = shutil.ignore_patterns("__pycache__", Path(__file__).name)
    shutil.copytree(Path(__file__).parent, BUNDLE, ignore=others, dirs_exist_ok=True)

    size = sum(file.stat().st_size for file in BUNDLE.rglob("*") if file.is_file())
    if size > MAX_BYTES:
        sys.exit(f"{BUNDLE} takes {size / 2**20:.1f} MiB, and may take {MAX_BYTES >> 20}")
    print(f"Wrote {BUNDLE.relative_to(ROOT)}, {size / 2**20:.1f} MiB. On the host: python3 run.py")


if __name__ == "__main__":
    main()

"""Installs Octavo in each of the ways that users do, and runs it from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from octavo import LLM

ROOT = Path(__file__).resolve().parent.parent
PINS = ROOT / "constraints.txt"
QUESTION = "What is the capital of France?"
MAX_CLIENT_PACKAGES = 8
# This build is for glibc 2.12, so it lacks more system functions than later builds do.
CONDA_PYTHON = "python=3.12.3"
CLIENT_PROGRAM = f"""
import asyncio, sys, octavo
from octavo.v1 import admin_pb2_grpc, generation_pb2_grpc

async def ask():
    async with octavo.AsyncClient(sys.argv[1]) as client:
        return await client.chat({QUESTION!r}, temperature=0, max_tokens=12)

with octavo.Client(sys.argv[1]) as client:
    stream = client.stream_chat({QUESTION!r}, temperature=0, max_tokens=12)
    print(text := "".join(reply.text for reply in stream))
assert asyncio.run(ask()).text == text
"""


def run(*command: object, folder: Path, **environment: str) -> subprocess.CompletedProcess[str]:
    """Runs a command in `folder`, without OCTAVO_* or PYTHON* variables. Exits if it fails."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OCTAVO_", "PYTHON"))}
    inherited["CCACHE_BASEDIR"] = tempfile.gettempdir()  # each build has a new temporary folder
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=folder, env=inherited | environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done


def check(
    name: str,
    source: object,
    folder: Path,
    wanted: list[str],
    pins: Path = PINS,
    **environment: str,
) -> None:
    """Installs Octavo from `source`, generates an answer, and uninstalls it.

    Each string in `wanted` must appear on stderr. Dependencies stay installed for the next check.
    """
    pip = folder / "venv/bin/pip"
    octavo = folder / "venv/bin/octavo"
    run(
        pip,
        "install",
        "--no-cache-dir",
        "--no-compile",
        "-c",
        pins,
        source,
        folder=folder,
        **environment,
    )
    question = [QUESTION, "--temperature=0", "--max-tokens=12"]
    done = run(octavo, "generate", *question, folder=folder, OCTAVO_DEVICE="cpu")
    if "Paris" not in done.stdout or not all(words in done.stderr for words in wanted):
        sys.exit(f"{name}: wanted Paris and {wanted}, and got:\n{done.stdout}{done.stderr}")
    run(octavo, "serve", "--help", folder=folder)
    run(pip, "uninstall", "--yes", "octavo", folder=folder)
    print(f"{name}: {done.stdout.strip()}", flush=True)


def check_client(folder: Path) -> None:
    """Installs octavo-client alone, from its sdist and from git, and calls a server through it."""
    python = folder / "client/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "client", folder=folder)
    run(sys.executable, "-m", "build", "--sdist", "-o", ".", ROOT / "client", folder=folder)
    pip = [sys.executable, "-m", "pip", "--python", python]
    sources = {
        "its sdist": next(folder.glob("octavo_client*")),
        "git": f"git+file://{ROOT}#subdirectory=client",
    }
    with LLM() as server:
        for name, source in sources.items():
            run(*pip, "install", "--no-cache-dir", source, folder=folder)
            listed = json.loads(run(*pip, "list", "--format=json", folder=folder).stdout)
            packages = [package["name"] for package in listed]
            said = run(python, "-c", CLIENT_PROGRAM, server.address, folder=folder).stdout.strip()
            if "Paris" not in said or len(packages) > MAX_CLIENT_PACKAGES:
                sys.exit(f"the client from {name}: got {said!r}, with {packages}")
            run(*pip, "uninstall", "--yes", "octavo-client", folder=folder)
            print(f"the client from {name}, in {len(packages)} packages: {said}", flush=True)


def write_lowest_versions(file: Path) -> Path:
    """Pins each dependency to the lowest version that pyproject.toml allows."""
    ranges = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    file.write_text("\n".join(re.sub(r">=([\d.]+).*", r"==\1", each) for each in ranges))
    return file


def check_conda(folder: Path) -> None:
    """Installs the last commit, with the lowest versions allowed, on conda-forge's Python."""
    channel = ["--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "-y", "-p", folder / "venv", *channel, CONDA_PYTHON, folder=folder)
    run(folder / "venv/bin/python", ROOT / "scripts/missing_names.py", folder=folder)
    lowest = write_lowest_versions(folder / "lowest.txt")
    name = "git, with the lowest versions, on conda-forge's Python"
    check(name, f"git+file://{ROOT}", folder, ["the cpu back end"], lowest)


def main() -> None:
    if not shutil.which("micromamba"):
        sys.exit("micromamba is needed, to install conda-forge's Python.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run(sys.executable, "-m", "venv", "venv", folder=folder)
        # This builds the sdist, and then the wheel from the sdist.
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
        (wheel,) = folder.glob("*.whl")
        (sdist,) = folder.glob("*.tar.gz")
        check("a wheel from the sdist", wheel, folder, ["the cpu back end"])

        tools = folder / "tools"  # links to every program on PATH except the C++ compilers
        tools.mkdir()
        for directory in filter(Path.is_dir, map(Path, os.environ["PATH"].split(os.pathsep))):
            for program in directory.iterdir():
                if "++" not in program.name and not (tools / program.name).is_symlink():
                    (tools / program.name).symlink_to(program)
        # Without CXX, CMake would also find a compiler in system folders that are not on PATH.
        no_compiler = {"PATH": str(tools), "CXX": "c++"}
        check("no compiler", sdist, folder, ["slow reference back end", "compiler"], **no_compiler)
        no_headers = {"SKBUILD_CMAKE_DEFINE": f"Python_INCLUDE_DIR={tools}"}
        check("no headers", sdist, folder, ["slow reference back end", "headers"], **no_headers)
        check_client(folder)

        shutil.rmtree(folder / "venv")
        check_conda(folder)


if __name__ == "__main__":
    main()

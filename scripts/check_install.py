"""Installs Octavo in each of the ways that users do, and runs it from outside the checkout."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command: object, folder: Path, **environment: str) -> subprocess.CompletedProcess[str]:
    """Runs a command in `folder`, without OCTAVO_* or PYTHON* variables. Exits if it fails."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OCTAVO_", "PYTHON"))}
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=folder, env=inherited | environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done


def check(name: str, source: object, folder: Path, wanted: list[str], **environment: str) -> None:
    """Installs Octavo from `source`, generates an answer, and uninstalls it.

    Each string in `wanted` must appear on stderr. Dependencies stay installed for the next check.
    """
    pip = folder / "venv/bin/pip"
    octavo = folder / "venv/bin/octavo"
    pins = f"--constraint={ROOT}/constraints.txt"
    run(
        pip, "install", "--no-cache-dir", "--no-compile", pins, source, folder=folder, **environment
    )
    question = ["What is the capital of France?", "--temperature=0", "--max-tokens=12"]
    done = run(octavo, "generate", *question, folder=folder, OCTAVO_DEVICE="cpu")
    if "Paris" not in done.stdout or not all(words in done.stderr for words in wanted):
        sys.exit(f"{name}: wanted Paris and {wanted}, and got:\n{done.stdout}{done.stderr}")
    run(pip, "uninstall", "--yes", "octavo", folder=folder)
    print(f"{name}: {done.stdout.strip()}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run(sys.executable, "-m", "venv", "venv", folder=folder)
        # This builds the sdist, and then the wheel from the sdist.
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
        (wheel,) = folder.glob("*.whl")
        (sdist,) = folder.glob("*.tar.gz")
        check("a wheel from the sdist", wheel, folder, ["the cpu back end"])
        check("git", f"git+file://{ROOT}", folder, ["the cpu back end"])

        tools = folder / "tools"  # links to every program on PATH except the C++ compilers
        tools.mkdir()
        for directory in filter(Path.is_dir, map(Path, os.environ["PATH"].split(os.pathsep))):
            for program in directory.iterdir():
                if "++" not in program.name and not (tools / program.name).is_symlink():
                    (tools / program.name).symlink_to(program)
        # Without CXX, CMake would also find a compiler in system folders that are not on PATH.
        no_compiler = {"PATH": str(tools), "CXX": "c++"}
        check("no compiler", sdist, folder, ["slow reference back end", "compiler"], **no_compiler)


if __name__ == "__main__":
    main()

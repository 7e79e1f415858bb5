"""Installs another commit of Octavo, so that a benchmark can time it in the same run."""

import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python_of(revision: str) -> Path:
    """An interpreter that has that commit's Octavo, and this environment's other packages."""
    commit = subprocess.check_output(["git", "rev-parse", "--short", revision], cwd=ROOT, text=True)
    folder = ROOT / "build/baselines" / commit.strip()
    python = folder / "bin/python"
    finished = folder / "installed"
    if not finished.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (packages,) = folder.glob("lib/*/site-packages")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        source = f"git+file://{ROOT}@{folder.name}"
        subprocess.run([*install, "--target", packages, source], check=True)
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        finished.touch()
    return python

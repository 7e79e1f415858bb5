"""Quantised checkpoints, as the packages that define each format write them."""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.makers.write import RECIPES

ENVIRONMENTS = Path(__file__).parents[2] / "build/makers"


def write_checkpoint(recipe: str, source: str, folder: Path, group_size: int) -> None:
    """Installs the packages first, if need be."""
    here = Path(__file__).parent
    subprocess.run([here / "setup.sh", ENVIRONMENTS], check=True)
    python = ENVIRONMENTS / RECIPES[recipe][0] / "bin/python"
    command = [python, here / "write.py", recipe, source, folder.absolute(), str(group_size)]
    with tempfile.TemporaryDirectory() as logs:
        subprocess.run(command, cwd=logs, check=True)

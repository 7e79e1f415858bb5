import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_benchmarks_run_at_toy_sizes():
    python = [sys.executable, "-m", "tests.support.quick_interpreter"]
    command = [*python, "benchmarks.gpu", "--toy", "--servers", "experts"]
    output = subprocess.check_output(command, text=True)
    assert (output.count("not measured"), output.count("Best ")) == (10, 3)
    assert output.count("the floor in") == 5 and "experts: a toy" in output

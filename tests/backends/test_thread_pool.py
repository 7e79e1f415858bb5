"""The C++ thread pool when the system has no memory for it. Each case has its own process."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")

PRELUDE = """
import os, resource, time
from contextlib import contextmanager
from pathlib import Path

import pytest, torch
from octavo_kernels.cpu import numerics
from octavo_kernels.cpu.backend import CpuBackend
from octavo_common.wire import Sample
from octavo_kernels.interface.backend import BackendUnavailableError
from octavo_kernels.interface.sampling import samples_tensor

torch.set_num_threads(1)
NUMERICS = numerics.choose(torch.float32)

@contextmanager
def spare_memory(megabytes):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))

def logits_for(rows, vocab_size):
    logits = torch.zeros(rows, vocab_size)
    logits.fill_diagonal_(100)
    return logits

def sample(backend, logits):
    samples = samples_tensor([Sample(temperature=1, draw=0.5)] * len(logits), logits.device)
    return backend.sample(logits, logits.shape[1], samples).tolist()
"""

NO_THREAD = """
def num_threads():
    return len(os.listdir("/proc/self/task"))

before = num_threads()
with spare_memory(40):  # enough for a few stacks
    with pytest.raises(BackendUnavailableError) as caught:
        CpuBackend(1024, NUMERICS)
    print(caught.value)
    deadline = time.monotonic() + 10  # a thread stays listed for a moment after it is joined
    while num_threads() > before:
        assert time.monotonic() < deadline, "the threads that did start were left running"
    print(sample(CpuBackend(2, NUMERICS), logits_for(4, 100)))
"""

# Sampling takes 8 bytes of scratch memory for each token, which a thread then keeps.
NO_SCRATCH = """
backend = CpuBackend(3, NUMERICS)
large = logits_for(3, 10_000_000)
with spare_memory(16):
    with pytest.raises(MemoryError):  # on every thread
        sample(backend, large)
    print(sample(backend, logits_for(4, 100)))

sample(backend, large[:1])  # a lone task runs on the calling thread, which now has its scratch
with spare_memory(16):
    print(sample(backend, large[:1]))
    with pytest.raises(MemoryError):  # on the pool's own threads only
        for _ in range(100):  # the caller may take every task before they wake
            sample(backend, large)
print(sample(backend, large))
"""


def run(script):
    """Gives the lines that the script prints."""
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + script],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | {"LC_ALL": "C"},
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_a_thread_that_cannot_start_is_a_clear_error():
    message, tokens = run(NO_THREAD)
    assert "1024 threads" in message and "--threads" in message
    assert "Resource temporarily unavailable" in message
    assert tokens == "[0, 1, 2, 3]"


def test_a_failed_allocation_in_a_task_raises_and_leaves_the_pool_usable():
    assert run(NO_SCRATCH) == ["[0, 1, 2, 3]", "[0]", "[0, 1, 2]"]

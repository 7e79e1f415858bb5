import atexit
import gc
import os
import shutil
import signal
import tempfile
from functools import cache

import pytest
from hypothesis import settings

from tests.support import (
    HAS_GPU,
    chat_models,
    checkpoints,
    cross_products,
    emulation,
    families,
    puppet,
    warm_starts,
)
from tests.support.quick_interpreter import hasten
from tests.support.servers import scheduler, serve

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
hasten()

# The servers keep their secret and their state here, and not in the user's own folder.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="octavo-state-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)

# Under `nohup`, the servers would inherit an ignored SIGHUP. They inherit no handler.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# Likewise SIGINT, in a shell's background job.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection():
    """Starts the template now, so that its imports overlap with collection."""
    if not HAS_GPU:  # warm starts have not been tried with CUDA
        warm_starts.install()
    gc.disable()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    cross_products.mark_slow_cases(items)


def pytest_collection_finish():
    """Hides torch, transformers and thousands of cases from each full garbage collection."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def pytest_runtest_logfinish():
    """Likewise hides what a test has imported or cached. Each worker's start collects in full."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def emulated_gpu(monkeypatch):
    """Triton's interpreter, with a batch-invariant product and with graphs."""
    emulation.emulate(monkeypatch.setattr)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return checkpoints.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    return checkpoints.write_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder for one of `families.FAMILIES`."""
    return cache(lambda name: families.write(tmp_path_factory.mktemp(name), name))


@pytest.fixture(params=families.FAMILIES)
def family(request, folder_of):
    return folder_of(request.param)


@pytest.fixture(scope="session")
def tiny(tiny_llama):
    """A server for the tests that leave it as they found it."""
    with serve(tiny_llama, num_blocks=2048, kv_cache_dtype="float32") as server:
        yield server


@pytest.fixture(scope="session")
def smollm():
    """The default model, with the default options."""
    with serve(checkpoints.SMOLLM, threads=None) as server:
        yield server


@pytest.fixture(scope="session")
def bare(tiny_llama):
    """A scheduler whose workers the test supplies."""
    with scheduler(tiny_llama, max_num_seqs=8) as server:
        yield server


@pytest.fixture
def worker(bare):
    with puppet.join(bare) as joined:
        yield joined


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Gives the folder for one of `chat_models.FAMILIES`."""
    return cache(lambda family: chat_models.write(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def agent(chat_model):
    """A server whose model reasons and calls tools as Qwen3 does, though at random."""
    with serve(
        chat_model("qwen"), num_blocks=2048, allowed_origins="https://app.example"
    ) as server:
        yield server

"""A batch keeps to one model's weights, whatever becomes of its server."""

import shutil
import signal
from contextlib import ExitStack, contextmanager

import pytest

from octavo_common.protos import admin_pb2
from tests.support import adapters, checkpoints
from tests.support.batches import generate, num_records, read, running, write
from tests.support.servers import free_port, serve, wait_until

NUM_LINES = 3000
ONE_BY_ONE = ["--max-tokens=1", "--concurrency=1"]


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    return [adapters.write(tmp_path_factory.mktemp("lora"), tiny_llama, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serve(tiny_llama, num_blocks=256) as started:
        yield started


def load(server, folder):
    return server.admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name="a", path=str(folder))).digest


@contextmanager
def paused(batch, folder):
    """Holds the batch still, once it has an answer."""
    wait_until(lambda: num_records(folder))
    batch.send_signal(signal.SIGSTOP)
    yield
    batch.send_signal(signal.SIGCONT)


def assert_stopped_unmixed(batch, folder, *words):
    assert batch.wait(60) == 1
    assert all(word in batch.said() for word in words), batch.said()
    records = read(folder / "out.jsonl")
    assert len(records) < NUM_LINES
    assert len({(record["weights"], record["root"]) for record in records}) == 1


@pytest.mark.parametrize("named_by", ["flag", "line", "body"])
def test_an_adapter_that_is_replaced_stops_the_batch(server, folders, tmp_path, named_by):
    line = {"prompt": "one"} | ({} if named_by == "flag" else {"model": "a"})
    line = {"custom_id": "x", "body": line} if named_by == "body" else line
    write(tmp_path / "in.jsonl", [line] * NUM_LINES)
    flags = [*ONE_BY_ONE, *["--model=a"] * (named_by == "flag")]
    first = load(server, folders[0])[:8]
    with running(tmp_path, "--address", server.address, *flags) as batch:
        with paused(batch, tmp_path):
            second = load(server, folders[1])[:8]
        assert_stopped_unmixed(batch, tmp_path, "adapter a", first, second)
    before = (tmp_path / "out.jsonl").read_bytes()
    again = generate(server, tmp_path, *flags)
    assert again.returncode == 1 and second.encode() in again.stderr
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_an_adapter_that_is_unloaded_stops_the_batch(server, folders, tmp_path):
    write(tmp_path / "in.jsonl", ["one"] * NUM_LINES)
    load(server, folders[0])
    with running(tmp_path, "--address", server.address, "--model=a", *ONE_BY_ONE) as batch:
        with paused(batch, tmp_path):
            server.admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="a"))
        assert_stopped_unmixed(batch, tmp_path, "no longer has a")


def test_an_adapter_that_no_line_names_may_change(server, folders, tmp_path):
    write(tmp_path / "in.jsonl", ["one"] * 200)
    load(server, folders[0])
    with running(tmp_path, "--address", server.address, *ONE_BY_ONE) as batch:
        with paused(batch, tmp_path):
            load(server, folders[1])
        assert batch.wait(60) == 0


def test_other_numerics_resume_a_batch(tiny, server, tmp_path):
    write(tmp_path / "in.jsonl", ["one"])
    assert generate(tiny, tmp_path, *ONE_BY_ONE).returncode == 0
    write(tmp_path / "in.jsonl", ["one", "two"])
    assert generate(server, tmp_path, *ONE_BY_ONE).returncode == 0
    first, second = read(tmp_path / "out.jsonl")
    assert first["fingerprint"] != second["fingerprint"] and first["weights"] == second["weights"]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["files", "quantization", "root"])
def test_a_restart_on_other_weights_stops_the_batch_and_its_rerun(tiny_llama, tmp_path, change):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    options = {"grpc_port": free_port(), "num_blocks": 256, "served_model_name": "m"}
    words = "or their quantisation have changed"
    write(tmp_path / "in.jsonl", ["one"] * NUM_LINES)
    with ExitStack() as stack:
        with serve(model, **options) as first:
            batch = stack.enter_context(running(tmp_path, "--address", first.address, *ONE_BY_ONE))
            wait_until(lambda: num_records(tmp_path))
        if change == "quantization":
            options["quantization"] = "int8"
        else:
            model = checkpoints.write_llama(model if change == "files" else tmp_path / "b", seed=1)
            words = words if change == "files" else str(model)
        second = stack.enter_context(serve(model, **options))
        assert_stopped_unmixed(batch, tmp_path, words)
        before = (tmp_path / "out.jsonl").read_bytes()
        again = generate(second, tmp_path, *ONE_BY_ONE)
    assert again.returncode == 1 and words in again.stderr.decode()
    assert (tmp_path / "out.jsonl").read_bytes() == before

"""`--state-dir`: what the admin service has changed outlasts the scheduler."""

import hashlib
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from octavo import Client, launcher
from octavo_common import user_secret
from octavo_common.errors import FatalError
from octavo_common.protos import admin_pb2
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model
from octavo_scheduler.frontend.adapters import loading, reader
from octavo_scheduler.messages import Setup
from octavo_scheduler.state import files
from octavo_scheduler.state.folder import open_state
from tests.support import adapters, chat_models, puppet
from tests.support.checkpoints import SMOLLM
from tests.support.servers import fails, free_port, run, scheduler, wait_until

SAMPLE = Path(__file__).with_name("state_samples") / "format-1"


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    return [adapters.write(tmp_path_factory.mktemp("lora"), tiny_llama, seed) for seed in range(3)]


def load(server, name, path):
    message = admin_pb2.LoadAdapterRequest(name=name, path=str(path))
    return server.admin.LoadAdapter(message, timeout=60).digest


def served(server):
    with Client(server.address) as client:
        return client.model_info().adapters


def test_a_killed_scheduler_comes_back_as_it_was_and_streams_go_on(tiny_llama, folders, tmp_path):
    """With no option but the ports, as `octavo scheduler` is run by hand."""
    legal, new = (shutil.copytree(folders[i], tmp_path / str(i)) for i in (0, 1))
    (legal / "chat_template.jinja").write_text(chat_models.FAMILIES["plain"][0])
    options = {"grpc_port": free_port(), "worker_bind": f"tcp://127.0.0.1:{free_port()}"}
    flags = [f"--lora-modules={name}={folders[2]}" for name in ("kept", "replaced", "unloaded")]
    settings = {"model": "legal", "max_tokens": 200, "ignore_eos": True, "n": 2, "logprobs": True}

    with (
        scheduler(tiny_llama, *flags, **options) as old,
        run("worker", scheduler=old.worker_address, threads=1, num_blocks=64) as worker,
        Client(old.address) as client,
    ):
        load(old, "legal", legal), load(old, "replaced", new), load(old, "gone", folders[2])
        for name in ("unloaded", "gone"):
            old.admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name=name))
        before, state = served(old), Path(old.stats().state_dir)
        assert state.parent == user_secret.state_folder() and len(set(before.values())) == 3
        assert len(list((state / "adapters").iterdir())) == 2
        shutil.rmtree(legal), shutil.rmtree(new)
        (worker_id,) = [each.id for each in wait_until(old.ready_workers)]

        stream = client.stream_chat("Hello", **settings)  # it has no seed
        replies = [next(stream)]
        worker.popen.suspend()
        old.process.popen.kill()
        with ThreadPoolExecutor(1) as pool:
            rest = pool.submit(list, stream)
            worker.popen.resume()
            with scheduler(tiny_llama, *flags, **options) as server:
                assert served(server) == before
                replies += rest.result(120)
                whole = client.chat("Hello", seed=replies[0].seed, **settings)
                with fails("NOT_FOUND", "WORKER_NOT_FOUND"):
                    server.admin.DrainWorker(admin_pb2.DrainWorkerRequest(id=worker_id))
    for choice in whole.choices:
        parts = [c for reply in replies for c in reply.choices if c.index == choice.index]
        assert [entry for part in parts for entry in part.logprobs] == choice.logprobs
        assert "".join(part.text for part in parts) == choice.text


def test_a_drain_lasts_a_failed_write_changes_nothing_and_the_sum_has_a_limit(
    tiny_llama, folders, tmp_path
):
    size = (folders[0] / "adapter_model.safetensors").stat().st_size
    options = {"state_dir": tmp_path / "state", "max_lora_memory": int(2.5 * size)}
    with scheduler(tiny_llama, **options) as server:
        with puppet.join(server, process_id="drained"):
            server.admin.DrainWorker(admin_pb2.DrainWorkerRequest(id=server.stats().workers[0].id))
        load(server, "a", folders[0]), load(server, "b", folders[0]), load(server, "b", folders[1])
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", "--max-lora-memory"):
            load(server, "c", folders[2])
        for file in tmp_path.glob("state/adapters/*/*.safetensors"):
            file.write_text("damaged")
        load(server, "a", folders[0]), load(server, "b", folders[1])  # which repairs the copies
        before = served(server)
        (obstacle := tmp_path / "state/.state.json.new").symlink_to("/dev/full")
        with fails("FAILED_PRECONDITION", "STATE_NOT_SAVED", "No space left"):
            load(server, "a", folders[2])
        obstacle.symlink_to("/dev/full")
        with fails("FAILED_PRECONDITION", "STATE_NOT_SAVED"):
            server.admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="a"))
        assert served(server) == before and not any((tmp_path / "state/incoming").iterdir())
        assert len(list((tmp_path / "state/adapters").iterdir())) == 2
        with pytest.raises(FatalError, match="another server is using"):
            open_state(SchedulerConfig(state_dir=tmp_path / "state"))
    with scheduler(tiny_llama, **options) as server, puppet.connect(server) as worker:
        assert served(server) == before
        worker.greet("drained")
        assert worker.receive().HasField("retirement")


def restored(folder, model_source, *lora_modules, succeeds=True):
    """The source of each adapter that a start would serve, and what it would log."""
    config = SchedulerConfig(str(model_source), state_dir=folder, lora_modules=list(lora_modules))
    with capture_logs() as lines:
        state = open_state(config)
    if succeeds:
        state.settle()
    state.close()
    return {each.name: each.source for each in state.adapters()}, [each["event"] for each in lines]


def test_a_changed_command_line_wins_and_says_so(folders, tmp_path):
    state = open_state(SchedulerConfig("m", state_dir=tmp_path, lora_modules=["a=1", "b=1"]))
    for name in "ac":
        state.record_load(name, "2", files.copy(folders[0], reader.FILES, state.incoming / name))
    state.record_unload("b")
    state.close()
    recorded = {"a": "2", "c": "2"}
    assert restored(tmp_path, "m", "b=1", "a=1") == (recorded, [])
    assert restored(tmp_path, "m", "b=./1/", f"a={Path.cwd()}/1") == (recorded, [])
    assert restored(tmp_path, "other") == ({}, ["another model's adapters are not served"])
    assert restored(tmp_path, "m", "a=typo", succeeds=False)[1]
    assert restored(tmp_path, "m", "b=1", "a=1") == (recorded, [])

    sources, events = restored(tmp_path, "m", "a=1", "b=3", "c=3")
    assert sources == {"a": "2", "b": "3", "c": "3"}
    assert events == ["--lora-modules has changed, and wins over the record"] * 2
    assert restored(tmp_path, "m", "b=1")[0] == {"b": "1"}
    assert not any((tmp_path / "adapters").iterdir())


def test_which_servers_have_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    settings = [{}, {"grpc_port": 1}, {"model": "other"}, {"grpc_port": 0}]
    states = [open_state(SchedulerConfig(**each)) for each in settings]
    assert len({state.path for state in states}) == 4
    with pytest.raises(FatalError, match="another server is using"):
        open_state(SchedulerConfig(host="127.0.0.2"))
    private = {k: v for k, v in launcher.private_options("m").items() if v and k != "log_level"}
    for each in ({"grpc_port": 0, "http_port": 0}, private | {"grpc_port": 2}):
        assert open_state(SchedulerConfig(**each)).path is None

    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    with pytest.raises(NotADirectoryError):  # it starts, and takes no change that it would lose
        open_state(SchedulerConfig()).record_unload("a")
    with pytest.raises(FatalError, match="--state-dir"):
        open_state(SchedulerConfig(state_dir=Path("/dev/null/state")))


@pytest.fixture(scope="module")
def start_from():
    """Gives the adapters that the default model would start with, from a state folder."""
    spec = model.load(SchedulerConfig(SMOLLM)).spec

    def start_from(folder):
        config = SchedulerConfig(SMOLLM, state_dir=folder, lora_modules=["retired=./retired"])
        state = open_state(config)
        try:
            return state, loading.at_start(Setup(config, "", 0, 0, state.adapters(), None), spec)
        finally:
            state.close()

    return start_from


def test_the_sample_of_format_1_is_restored_whole(start_from, tmp_path):
    """Never write this sample again: every later release must read it."""
    state, (legal,) = start_from(shutil.copytree(SAMPLE, tmp_path / "state"))
    assert (legal.name, legal.source) == ("legal", "/srv/adapters/legal")
    assert (
        legal.adapter.digest == "fb7bd5d5817b9cabad24ec166470749add741ff82328403f59e39bc94f112ab2"
    )
    assert legal.adapter.chat.end == "<|endoftext|>" and legal.adapter.chat.templates
    assert state.drained_workers == ["0f8fad5bd9cb469fa16570867728950e"]
    (copy,) = (SAMPLE / "adapters").iterdir()
    names = sorted(each.name for each in copy.iterdir())
    listing = subprocess.check_output(["sha256sum", *names], cwd=copy)
    assert hashlib.sha256(listing).hexdigest() == copy.name


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("state.json", lambda data: data[:90], "state.json is damaged"),
        ("state.json", lambda _: b"", "state.json is damaged"),
        ("state.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "has format 2"),
        ("state.json", lambda data: data.replace(b'"files"', b'"file"'), "legal.files: field"),
        ("adapters/*/*.safetensors", lambda data: data[:-1] + b"0", "cannot restore the adapter"),
        ("adapters/*/*.jinja", None, "damaged or missing"),
    ],
)
def test_damage_stops_the_start_and_loses_nothing(start_from, tmp_path, file, change, words):
    (path,) = (folder := shutil.copytree(SAMPLE, tmp_path / "state")).glob(file)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    before = {each: each.read_bytes() for each in folder.rglob("*.*")}
    with pytest.raises(FatalError, match=words):
        start_from(folder)
    assert before == {each: each.read_bytes() for each in folder.rglob("*.*")}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_that_an_editor_has_saved(start_from, tmp_path, encoding):
    file = shutil.copytree(SAMPLE, tmp_path / "state") / "state.json"
    text = json.dumps(json.loads(file.read_text()), indent="\t")
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert [each.name for each in start_from(file.parent)[1]] == ["legal"]

"""Weight files that change while a worker loads them, or after it has."""

import os
import shutil
from itertools import count

import pytest

from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Assignment
from octavo_worker.loading.checkpoint import Checkpoint
from tests.support import in_process
from tests.support.checkpoints import write_llama

FILE = "model.safetensors"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("other"), seed=1)


def rename(source, target):
    os.rename(shutil.copy(source, f"{target}.new"), target)  # noqa: PTH104


def overwrite_keeping_the_time(source, target):
    status = target.stat()
    shutil.copyfile(source, target)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def before_reads(monkeypatch, action):
    """Calls `action` with the number of each tensor that is about to be read."""
    read, numbers = Checkpoint.tensor, count()
    monkeypatch.setattr(
        Checkpoint, "tensor", lambda *a, **k: (action(next(numbers)), read(*a, **k))[1]
    )


@pytest.mark.parametrize("replace", [rename, overwrite_keeping_the_time])
def test_a_file_replaced_in_mid_load_is_never_served_as_a_mix(folder, other, monkeypatch, replace):
    expected = in_process.Worker(other)
    before_reads(monkeypatch, lambda n: n == 8 and replace(other / FILE, folder / FILE))
    worker = in_process.Worker(folder)
    assert worker.ready.fingerprint == expected.ready.fingerprint
    assert worker.generate([5, 6], 8) == expected.generate([5, 6], 8)


def test_a_file_that_keeps_changing_or_is_cut_short_is_an_error(folder, other, monkeypatch):
    before_reads(monkeypatch, lambda _: rename(other / FILE, folder / FILE))
    with pytest.raises(FatalError, match="keep changing"):
        in_process.Worker(folder)
    monkeypatch.undo()
    before_reads(monkeypatch, lambda n: n == 8 and os.truncate(folder / FILE, 5000))
    with pytest.raises(FatalError, match=f"{FILE} is missing or damaged"):
        in_process.Worker(folder)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_loaded_weights_stay_until_there_is_a_new_scheduler(folder, other, backend):
    worker = in_process.Worker(folder, backend=backend)
    expected = worker.generate([5, 6], 8)
    for change in (lambda file: os.truncate(file, 0), lambda file: shutil.copy(other / FILE, file)):
        change(folder / FILE)
        assert worker.rank.prepare(worker.assignment) == worker.ready
        assert worker.generate([5, 6], 8) == expected
    from_another = Assignment()
    from_another.CopyFrom(worker.assignment)
    from_another.scheduler_id = "another"
    assert worker.rank.prepare(from_another) == in_process.Worker(other, backend=backend).ready

"""One fleet serves one model's weights, and tells why a worker cannot join it."""

import os
import shutil

import pytest

from octavo_common import weights
from octavo_common.protos import worker_pb2 as pb
from octavo_worker.loading.checkpoint import Checkpoint
from tests.support import puppet
from tests.support.checkpoints import SMOLLM, edit_json, write_llama
from tests.support.servers import run, scheduler, wait_until

pytestmark = pytest.mark.slow


def refusal(server, digest):
    with puppet.connect(server) as worker:
        worker.greet()
        worker.receive()
        worker.send(ready=pb.Ready(num_blocks=8, weights_digest=digest))
        return worker.receive().dismissal.reason


def test_a_worker_with_the_last_schedulers_weights_is_refused_though_it_comes_first(
    tiny_llama, tmp_path
):
    address, new = f"ipc://{tmp_path}/link", write_llama(tmp_path / "new", seed=1)
    with run("worker", scheduler=address, model_path=tiny_llama, num_blocks=64) as stale:
        with scheduler(tiny_llama, worker_bind=address) as server:
            old_answer = server.choice([5])
        with scheduler(new, worker_bind=address) as server:
            assert "its weights differ" in stale.failure()
            with server.worker(num_blocks=64):
                assert server.choice([5]) != old_answer


def test_a_hub_models_weights_are_known_without_a_download(tmp_path):
    with scheduler(SMOLLM, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}) as server:
        assert "its weights differ" in refusal(server, "another")
        with puppet.join(server, weights_digest=Checkpoint(SMOLLM, None, {}).digest()):
            assert not list(tmp_path.rglob(weights.SINGLE))


@pytest.mark.parametrize("content", [None, "version https://git-lfs.github.com/spec/v1\n"])
def test_weights_that_the_scheduler_cannot_know_last_only_as_long_as_their_workers(
    tiny_llama, tmp_path, content
):
    file = shutil.copytree(tiny_llama, tmp_path / "model") / weights.SINGLE
    file.write_text(content) if content else file.unlink()
    with scheduler(file.parent) as server:
        with puppet.join(server, weights_digest="first"):
            assert "those of the other workers" in refusal(server, "second")
        with puppet.join(server, weights_digest="second"):
            assert "those of the other workers" in refusal(server, "first")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_worker_that_loses_its_link_rejoins_with_the_weights_that_it_holds(
    tiny_llama, tmp_path, ranks
):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    options = {"num_blocks": 64, "tensor_parallel_size": ranks}
    with scheduler(folder) as server, server.worker(**options) as worker:
        expected = server.choice([5], logprobs=True)
        os.truncate(folder / weights.SINGLE, 1000)
        worker.popen.suspend()
        wait_until(lambda: not server.ready_workers())
        worker.popen.resume()
        assert server.choice([5], logprobs=True) == expected


def test_a_file_that_is_cut_short_costs_no_worker_when_the_scheduler_restarts(tiny_llama, tmp_path):
    folder, address = shutil.copytree(tiny_llama, tmp_path / "model"), f"ipc://{tmp_path}/link"
    with run("worker", scheduler=address, num_blocks=64):
        with scheduler(folder, worker_bind=address) as server:
            expected = server.choice([5], logprobs=True)
        os.truncate(file := folder / weights.SINGLE, file.stat().st_size - 1)
        with scheduler(folder, worker_bind=address) as server:
            assert server.choice([5], logprobs=True) == expected


def test_a_workers_fatal_reason_reaches_the_schedulers_log(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_json(folder / "config.json", num_hidden_layers=3)
    with scheduler(folder) as server, run("worker", scheduler=server.worker_address) as worker:
        assert "no tensor model.layers.2" in worker.failure()
        assert "no tensor model.layers.2" in server.process.await_event("worker dropped")["reason"]
    edit_json(folder / "config.json", model_type="phi")
    with run("scheduler", folder, worker_bind=f"ipc://{tmp_path}/link") as refused:
        assert "architecture phi is not supported" in refused.failure()
        assert not refused.events("listening")

import gc
import json
import os
import re
import shutil
import subprocess
import sys
import weakref
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from octavo_common import architectures
from octavo_common.errors import FatalError
from octavo_common.families import by_model_type
from octavo_common.families.family import Family
from octavo_common.protos.generation_pb2 import GetModelRequest
from octavo_common.protos.worker_pb2 import Assignment
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model
from octavo_scheduler.frontend.model_files import _TEXT_FILES
from octavo_worker.config import WorkerConfig
from octavo_worker.layers import mlp, rotary
from octavo_worker.loading.checkpoint import Checkpoint
from octavo_worker.models.base import Model
from octavo_worker.startup import devices
from tests.quantization import samples
from tests.support import in_process
from tests.support.checkpoints import edit_json, write_llama
from tests.support.mock_hub import hub_served_by
from tests.support.servers import octavo, run, serve


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "phi"}, "architecture phi is not supported"),
        ({"model_type": "unheard-of"}, "architecture unheard-of is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantisation hqq is not supported"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1.0}}, "spiral"),
        ({"hidden_act": "mish"}, "activation mish"),
    ],
)
def test_the_scheduler_itself_refuses_what_no_worker_could_run(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(FatalError, match=message):
        model.load(SchedulerConfig(model=str(folder)))


def test_the_workers_can_run_all_that_the_scheduler_accepts():
    for record in by_model_type().values():
        assert issubclass(resolve_name(f"octavo_worker.models.{record.model}"), Model)
    assert set(architectures.ROPE_TYPES) == {*rotary.EXTRAPOLATION_WEIGHTS, "longrope"}
    assert set(Family.activations) == set(mlp.ACTIVATIONS)


def test_the_rope_table_follows_the_cache_and_not_the_models_length(folder, tiny_llama):
    edit_json(folder / "config.json", max_position_embeddings=1_010_000)
    worker = in_process.Worker(folder, num_blocks=256)
    assert len(worker.rank.runner.model.layers[0].mixer.settings.rotary) == 4096
    assert worker.generate([5] * 900, 4) == in_process.Worker(tiny_llama).generate([5] * 900, 4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a GPU that torch cannot use")
def test_a_gpu_that_torch_cannot_use_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "NVIDIA_DEVICE", tmp_path)
    with capture_logs() as logs:
        assert devices.choose(WorkerConfig())[0].type == "cpu"
    (warning,) = logs
    assert re.search("driver|CUDA", warning["reason"])
    with pytest.raises(FatalError, match=re.escape(warning["reason"])):
        devices.choose(WorkerConfig(device="cuda"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 99}, r"shape \[100, 72\], and the config implies \[99, 72\]"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(FatalError, match=message):
        in_process.Worker(folder)


def test_an_untied_head_without_its_tensor_stops_start_up(tmp_path):
    edit_json(
        write_llama(tmp_path, tie_word_embeddings=True) / "config.json", tie_word_embeddings=False
    )
    with pytest.raises(FatalError, match="no tensor lm_head"):
        in_process.Worker(tmp_path)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated"),
        (404, "RepoNotFound", "neither a folder nor a model"),
        (404, "EntryNotFound", "has no config.json"),
    ],
)
def test_a_gated_or_missing_model_gets_one_line(status, code, message, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with hub_served_by(Hub, tmp_path) as settings:
        ports = ["--grpc-port=0", "--http-port=0", f"--worker-bind=ipc://{tmp_path}/link"]
        result = octavo("scheduler", "some/model", *ports, **settings)
    _starting, line = result.stderr.decode().splitlines()
    assert result.returncode == 1 and message in line


def test_a_mirror_serves_the_commit_whose_files_it_has(tmp_path):
    held, newer, content = "a" * 40, "b" * 40, b"{}"
    names = ["additional_chat_templates/tool_use.jinja", "config.json", "tokenizer.json"]
    api = "/api/models/some/model"
    tree = [
        {"type": "file", "path": name, "size": len(content), "oid": name}
        for name in [*names, "onnx/config.json"]
    ]
    pages = {f"/some/model/resolve/{at}/{name}": content for at in ("main", held) for name in names}
    pages[f"{api}/tree/{held}"] = json.dumps(tree).encode()
    for revision, commit in {"main": newer, held: held}.items():
        pages[f"{api}/revision/{revision}"] = json.dumps({"id": "model", "sha": commit}).encode()

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            page = pages.get(self.path.partition("?")[0], b"")
            self.send_response(200 if page else 404)
            self.send_header("X-Repo-Commit", held)
            self.send_header("ETag", "one")
            self.send_header("Content-Length", len(page))
            self.end_headers()
            return page

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    fetch = f"from octavo_common import hub; print(hub.fetch('some/model', None, {_TEXT_FILES}))"
    with hub_served_by(Mirror, tmp_path) as settings:
        result = subprocess.run(
            [sys.executable, "-c", fetch], env=settings, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    fetched = Path(result.stdout.strip())
    files = sorted(str(file.relative_to(fetched)) for file in fetched.rglob("*.*"))
    assert (fetched.name, files) == (held, names)


@pytest.mark.slow
def test_a_gguf_file_is_served_from_the_hub(tmp_path):
    commit, content = "a" * 40, (samples.FOLDER / "gpt2-Q8_0.gguf").read_bytes()
    paths = {f"/some/model/resolve/{at}/8-bit/model.gguf" for at in ("main", commit)}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            page = content if self.path in paths else b""
            self.send_response(200 if page else 404)
            self.send_header(*("ETag", "one") if page else ("X-Error-Code", "EntryNotFound"))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", len(page))
            self.end_headers()
            return page

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with hub_served_by(Hub, tmp_path) as settings:
        with serve("some/model/8-bit/model.gguf", env=os.environ | settings) as server:
            assert server.api.GetModel(GetModelRequest()).revision == commit
            assert len(server.choice("one two").token_ids) == 8
        with run(
            "scheduler",
            "some/model/other.gguf",
            env=os.environ | settings,
            worker_bind=f"ipc://{tmp_path}/link",
        ) as refused:
            assert "some/model has no other.gguf" in refused.failure()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_missing_or_damaged_file_is_named(folder, name, damage):
    file = folder / name
    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(FatalError, match=name.removesuffix(".json")):
        in_process.Worker(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_blocks": None, "kv_cache_size": 100}, "raise --kv-cache-size"),
        ({"num_blocks": None, "kv_cache_size": 2**60}, "smaller --kv-cache-size"),
        ({"kv_cache_size": 100}, "not both"),
        ({"device": "abacus"}, "--device abacus"),
        ({"device": "mps"}, "use cpu or cuda"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"backend": "cpu", "kv_cache_dtype": "bfloat16"}, "float16 or float32"),
    ],
)
def test_bad_worker_options(folder, options, message):
    with pytest.raises(FatalError, match=message):
        in_process.Worker(folder, **options)


def test_without_the_extension_the_reference_runs_with_a_warning(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "octavo_kernels.cpu._native", None)
    with capture_logs() as logs:
        assert in_process.Worker(folder).ready.backend == "reference"
    (warning,) = [log for log in logs if log["log_level"] == "warning"]
    assert "C++17 compiler" in warning["reason"]
    with pytest.raises(FatalError, match="cpu back end cannot run"):
        in_process.Worker(folder, backend="cpu")


def test_the_fingerprint_follows_numerics_but_not_threads_or_paths(folder, tiny_llama):
    fingerprint = in_process.Worker(folder, threads=1).ready.fingerprint
    assert in_process.Worker(tiny_llama, threads=2).ready.fingerprint == fingerprint
    assert in_process.Worker(folder, kv_cache_dtype="float16").ready.fingerprint != fingerprint


@pytest.mark.parametrize("odd_one", ["lm_head.weight", "model.layers.1.self_attn.v_proj.weight"])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_one_matrix_does_not_decide_the_checkpoints_type(folder, odd_one, dtypes):
    file = folder / "model.safetensors"
    save_file({name: t.to(dtypes[name == odd_one]) for name, t in load_file(file).items()}, file)
    assert Checkpoint(str(folder), None, {}).dtype(torch.device("cpu")) == dtypes[0]


def test_slow_bfloat16_gets_a_warning(folder):
    with capture_logs() as logs:
        in_process.Worker(folder, compute_dtype="bfloat16", instruction_set="portable")
    (warning,) = [log for log in logs if log["log_level"] == "warning"]
    assert "slower than float32" in warning["event"]


def test_the_arithmetic_is_logged_and_is_part_of_the_fingerprint(folder):
    fingerprints = set()
    for name in ("float32", "bfloat16"):
        with capture_logs() as logs:
            worker = in_process.Worker(folder, dtype="bfloat16", compute_dtype=name)
        (chosen,) = [log for log in logs if log["event"] == "back end chosen"]
        assert f"compute {name}," in chosen["numerics"]
        fingerprints.add(worker.ready.fingerprint)
    assert len(fingerprints) == 2


def test_end_tokens_and_defaults_come_from_every_config_file(folder):
    edit_json(folder / "config.json", eos_token_id=[5, 6])
    edit_json(folder / "generation_config.json", eos_token_id=7, temperature=0.5, top_k=9)
    served = model.load(SchedulerConfig(model=str(folder)))
    assert served.eos_token_ids == {2, 5, 6, 7}
    defaults = served.default_sampling
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.5, 9, 1)


def test_a_new_assignment_frees_the_old_cache_and_weights_at_once(tiny_llama, tiny_gpt2):
    worker = in_process.Worker(tiny_llama)
    worker.generate([5, 6], 3)
    old = [weakref.ref(each) for each in (worker.rank.runner.cache, worker.rank.runner.model)]
    other = model.load(SchedulerConfig(model=str(tiny_gpt2))).spec
    gc.disable()
    try:
        worker.rank.prepare(Assignment(model=other, block_size=16, max_num_seqs=8))
        assert [each() for each in old] == [None, None]
    finally:
        gc.enable()

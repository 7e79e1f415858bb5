"""AWQ, GPTQ, compressed-tensors and FP8 checkpoints, as their makers' packages wrote them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.makers import write
from octavo_common import quantization
from octavo_common.errors import FatalError
from octavo_scheduler.frontend.model_files import read_json
from octavo_scheduler.frontend.quantization_files import with_settings
from octavo_worker.loading.formats import folder_files
from tests.quantization import samples, support
from tests.support import backends, in_process
from tests.support.checkpoints import edit_json

Q = "model.layers.0.self_attn.q_proj"
ROUNDED_INPUTS = {"ct-w8a8": 0.15, "ct-fp8": 0.3, "ct-fp8-dynamic": 0.3}  # on a GPU, to 8 bits


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return samples.write_source(tmp_path_factory.mktemp("source"))


def test_there_is_a_sample_of_each_recipe_and_a_reader_for_each_method():
    assert set(samples.SAFETENSORS) == set(write.RECIPES)
    assert {*folder_files.READERS, "modelopt"} == set(quantization.METHODS)  # which is read as fp8


@pytest.mark.parametrize("name", samples.SAFETENSORS)
def test_weights_equal_those_that_the_makers_dequantise(name, source):
    weights = support.dequantized(samples.FOLDER / name, source)
    expected = json.loads((samples.FOLDER / name / "dequantized.json").read_text())
    assert len(expected) >= 6
    for module, digest in expected.items():
        dtype = getattr(torch, digest.split()[0])
        assert write.digest(weights[f"{module}.weight"].to(dtype)) == digest


@pytest.mark.parametrize("name", samples.SAFETENSORS)
def test_answers_follow_transformers_on_those_weights(name, source, tmp_path):
    folder, exact = samples.FOLDER / name, shutil.copytree(source, tmp_path / "exact")
    support.replace_weights(exact, support.dequantized(folder, source))
    assert support.errors(folder, exact, tokenizer=source, backend="reference").max() < 1e-4
    # These round their inputs: to 8 bits for narrow weights, and to 16 for 8-bit ones.
    bound = 0.001 if "8" in name else 0.1
    assert support.errors(folder, exact, tokenizer=source, backend="cpu").max() < bound


@pytest.mark.parametrize("name", samples.SAFETENSORS)
@pytest.mark.slow
def test_answers_on_triton(name, source, tmp_path):
    bound = ROUNDED_INPUTS.get(name, 1e-4)
    folder, exact = samples.FOLDER / name, shutil.copytree(source, tmp_path / "exact")
    support.replace_weights(exact, support.dequantized(folder, source))
    options = backends.options("triton") | {"dtype": "float32"}
    assert (
        support.errors(folder, exact, support.PROMPT[:9], tokenizer=source, **options).max() < bound
    )


def test_q_k_and_v_each_keep_a_scale_of_their_own(source):
    tensors = load_file(samples.FOLDER / "ct-fp8/model.safetensors")
    scales = [tensors[f"{Q.replace('q_', f'{kind}_')}.weight_scale"] for kind in "qkv"]
    assert len({float(scale) for scale in scales}) == 3
    weights = support.dequantized(samples.FOLDER / "ct-fp8", source)
    x = torch.eye(64)
    worker = in_process.Worker(samples.FOLDER / "ct-fp8", tokenizer=source)
    expected = torch.cat([weights[f"{Q.replace('q_', f'{kind}_')}.weight"] for kind in "qkv"])
    assert torch.equal(worker.rank.runner.model.layers[0].mixer.qkv(x), expected.T)


def copy_of(name, tmp_path, **changes):
    folder = shutil.copytree(samples.FOLDER / name, tmp_path / name)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quantisation bitsandbytes is not supported"),
        ("awq", {"quant_method": None}, "names no quant_method"),
        ("awq", {"version": "GEMV"}, "AWQ version gemv"),
        ("awq", {"bits": 3}, "AWQ bits 3"),
        ("awq", {"group_size": "many"}, "quantization_config in config.json is not valid"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ format marlin"),
        ("gptq", {"bits": 5}, "GPTQ bits 5"),
        ("gptq", {"bits": "4"}, "GPTQ bits '4', as text, is not"),
        ("gptq", {"rotation": "hadamard"}, "has a rotation"),
        ("fp8-blocks", {"fmt": "e5m2"}, "FP8 format e5m2"),
        ("ct-w4a16", {"format": "nvfp4-pack-quantized"}, "format nvfp4-pack-quantized"),
        ("ct-w4a16", {"transform_config": {"config_groups": {}}}, "has a transform_config"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_the_scheduler_refuses_other_formats_by_name(name, changes, message, source, tmp_path):
    with pytest.raises(FatalError, match=message):
        support.load(copy_of(name, tmp_path, **changes), tokenizer=source)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("awq", "qzeros", None, f"no tensor {Q}.qzeros"),
        ("awq", "qweight", lambda t: t[:, :-1], f"{Q}.qweight has the shape"),
        ("awq", "scales", lambda t: t.flatten(), f"{Q}.scales is not a matrix"),
        ("gptq", "qweight", lambda t: t[:-1], "does not fit 64 inputs"),
        ("gptq", "qweight", lambda t: t.short(), f"{Q}.qweight is I16"),
        ("gptq", "g_idx", lambda t: t + 1, f"{Q}.g_idx is damaged"),
        ("ct-w8a8", "weight_scale", None, f"no tensor {Q}.weight_scale"),
        ("ct-w8a8", "weight_scale", lambda t: t[:5], "does not fit a 64 x 64 matrix"),
        ("ct-fp8", "weight", lambda t: t.view(torch.float8_e5m2), f"{Q}.weight is F8_E5M2"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, tensor, change, message, source, tmp_path):
    file = copy_of(name, tmp_path) / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    old = tensors.pop(f"{Q}.{tensor}")
    save_file(tensors | ({f"{Q}.{tensor}": change(old).contiguous()} if change else {}), file)
    with pytest.raises(FatalError, match=message):
        in_process.Worker(file.parent, tokenizer=source)


@pytest.mark.parametrize("name", ["awq", "ct-w4a16", "fp8-blocks"])
def test_quantised_tensors_without_their_config_are_refused(name, source, tmp_path):
    edit_json((folder := copy_of(name, tmp_path)) / "config.json", quantization_config=None)
    with pytest.raises(FatalError, match=r"has no quantization_config|is F8_E4M3"):
        in_process.Worker(folder, tokenizer=source)


def test_the_older_name_of_the_config_is_read_but_plain_sparsity_is_no_quantisation(
    source, tmp_path
):
    file = copy_of("ct-w8a8", tmp_path) / "config.json"
    expected = in_process.Worker(file.parent, tokenizer=source).generate([5], 4)
    settings = json.loads(file.read_text())["quantization_config"]
    edit_json(file, quantization_config=None, compression_config=settings)
    assert in_process.Worker(file.parent, tokenizer=source).generate([5], 4) == expected
    sparse = shutil.copytree(source, tmp_path / "sparse")
    edit_json(sparse / "config.json", compression_config={"sparsity_config": {"format": "dense"}})
    assert in_process.Worker(sparse).generate([5], 4) == in_process.Worker(source).generate([5], 4)


@pytest.mark.parametrize(
    ("name", "file", "content", "weights"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}, "model"),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}, "gptq_model-4bit-32g"),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "model"),
        ("ct-fp8", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "model"),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, content, weights, source, tmp_path):
    def answer(folder):
        return in_process.Worker(folder, scheduler={"tokenizer": str(source)}).generate([5, 6], 4)

    folder = shutil.copytree(samples.FOLDER / name, tmp_path / name)
    edit_json(folder / "config.json", quantization_config=None)
    (folder / file).write_text(json.dumps(content))
    (folder / "model.safetensors").rename(folder / f"{weights}.safetensors")
    assert answer(folder) == answer(samples.FOLDER / name)


def test_modelopts_other_formats_are_refused_before_any_weight_is_read(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "a", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(FatalError, match="ModelOpt quantisation NVFP4 is not supported"):
        support.load(folder)


@pytest.mark.parametrize(
    ("stated", "remote", "expected"),
    [("old", "model", None), (None, "gptq_model-4bit-32g", "gptq_model-4bit-32g.safetensors")],
)
def test_gptqs_weights_are_found_before_they_are_downloaded(stated, remote, expected, tmp_path):
    own = {"bits": 4, "group_size": 32, "model_file_base_name": stated}
    (tmp_path / "quantize_config.json").write_text(json.dumps(own))
    config = with_settings({}, tmp_path, read_json, lambda: [f"{remote}.safetensors"])
    assert config.get("transformers_weights") == expected

"""Quantised weights in each family: in fused tensors, in experts, and under an adapter."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.quantization import samples, support
from tests.support import adapters, in_process, oracle
from tests.support.checkpoints import edit_json
from tests.support.in_process import params


def test_each_family_quantised_as_it_loads(family, tmp_path):
    tensors = load_file(family / "model.safetensors")
    left_alone = ("wpe", "positions", ".gate.", "router", "vision", "projector", "visual", "conv1d")
    left_alone += ("expert_gate", "_bias")
    for name, weight in tensors.items():
        if weight.ndim > 1 and not any(word in name for word in left_alone):
            is_transposed = ".h." in name or f"{name}_bias" in tensors  # in GPT-2 and gpt-oss
            matrices = weight.mT if is_transposed else weight
            rounded = support.rounded("int8", matrices.flatten(0, -2)).view(matrices.shape)
            tensors[name] = rounded.mT if is_transposed else rounded
    support.replace_weights(exact := shutil.copytree(family, tmp_path / "exact"), tensors)
    options = {"quantization": "int8", "backend": "reference"}
    assert support.errors(family, exact, support.PROMPT[:30], **options).max() < 1e-4


def test_each_family_from_an_fp8_checkpoint(family, tmp_path):
    stored, exact = (shutil.copytree(family, tmp_path / name) for name in ("stored", "exact"))
    tensors = load_file(family / "model.safetensors")
    linear = ("_proj.weight", "fc1.weight", "w1.weight", "w2.weight", "w3.weight", "gate.weight")
    codes = {}
    for name, weight in tensors.items():
        if name.endswith(linear) and ".attn.c_" not in name and ".mlp.c_" not in name:
            scale = codes[f"{name}_scale"] = weight.abs().amax(dim=1, keepdim=True) / 448
            codes[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[name] = codes[name].float() * scale
    support.replace_weights(exact, tensors)
    support.replace_weights(stored, tensors | codes)
    edit_json(stored / "config.json", quantization_config={"quant_method": "fp8"})
    assert support.errors(stored, exact).max() < 1e-4


@pytest.mark.parametrize("name", ["llama-F16", "gpt2-Q8_0"])
def test_an_adapter_on_a_gguf_file(name, tmp_path):
    source = samples.GGUF[name].write_source(tmp_path / "source")
    file = samples.FOLDER / f"{name}.gguf"
    support.replace_weights(source, support.dequantized(file, source))
    adapter = adapters.write(tmp_path / "adapter", source)
    worker = in_process.Worker(file)
    ((tokens, logprobs),) = worker.run(
        [(support.PROMPT, params(4, adapter=worker.adapter(adapter)))]
    )
    expected = oracle.logprobs(
        adapters.merged(tmp_path / "merged", source, adapter), support.PROMPT, tokens
    )
    assert logprobs == pytest.approx(expected[range(4), tokens].tolist(), abs=1e-3)

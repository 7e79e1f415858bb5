"""Has a format's own package quantise a model. It runs in that package's environment.

    python write.py RECIPE SOURCE FOLDER GROUP_SIZE

It also writes dequantized.json, with a hash of each weight as that package dequantises it.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

Weights = Iterator[tuple[str, torch.Tensor]]  # [outputs, inputs], by module

LENGTH = 256
# None of these is among the texts that benchmarks.accuracy scores.
TEXT = "".join(topics[name] for name in ("specialnames", "compound", "typesseq", "string-methods"))


def calibration(source: str) -> list[list[int]]:
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(source).encode(TEXT)
    return [ids[start : start + LENGTH] for start in range(0, len(ids), len(ids) // 16)][:16]


def modules(folder: Path, suffix: str) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """Each module that has a tensor with that suffix, and all its tensors."""
    tensors = load_file(folder / "model.safetensors")
    for module in (name.removesuffix(suffix) for name in tensors if name.endswith(suffix)):
        own = {
            k.removeprefix(f"{module}."): v
            for k, v in tensors.items()
            if k.startswith(f"{module}.")
        }
        yield module, own


def autoawq(source: str, folder: Path, group_size: int) -> Weights:
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    # Its search keeps the original weights with `cpu()`, which on a CPU would make no copy.
    torch.Tensor.cpu = torch.Tensor.clone
    model = AutoAWQForCausalLM.from_pretrained(source, torch_dtype=torch.float32)
    settings = {"zero_point": True, "q_group_size": group_size, "w_bit": 4, "version": "GEMM"}
    data = {"calib_data": calibration(source), "max_calib_seq_len": LENGTH}
    model.quantize(None, settings, apply_clip=False, **data)  # clipping takes an hour on a CPU
    model.model.half()
    model.save_quantized(str(folder))
    for module, own in modules(folder, ".qweight"):
        yield module, dequantize_gemm(own["qweight"], own["qzeros"], own["scales"], 4, group_size).T


def gptqmodel(source: str, folder: Path, group_size: int, /, **settings: object) -> Weights:
    os.cpu_count = partial(max, 4, os.cpu_count())  # with fewer, its thread pool cannot be made
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(
        **{"group_size": group_size, "device": "cpu", "offload_to_disk": False} | settings
    )
    model = GPTQModel.load(source, config, dtype=torch.float16)
    model.quantize(
        [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration(source)]
    )
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    for name, module in loaded.model.named_modules():
        if hasattr(module, "qweight"):
            yield name, module.dequantize_weight().T


def llmcompressor(
    source: str, folder: Path, group_size: int, scheme: str, **weights: object
) -> Weights:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    chosen = preset_name_to_scheme(scheme, ["Linear"])
    if chosen.weights.group_size:
        weights = {"group_size": group_size} | weights
    if chosen.weights.block_structure:
        weights = {"block_structure": [group_size, group_size]} | weights
        chosen.input_activations.group_size = group_size
    chosen.weights = chosen.weights.model_copy(update=weights)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    recipe = QuantizationModifier(config_groups={"group_0": chosen}, ignore=["lm_head"])
    needs_data = chosen.input_activations and not chosen.input_activations.dynamic
    data = Dataset.from_dict({"input_ids": calibration(source)}) if needs_data else None
    oneshot(model=model, recipe=recipe, dataset=data)
    model.save_pretrained(folder, save_compressed=True)
    layout = json.loads((folder / "config.json").read_text())["quantization_config"]["format"]
    compressor = BaseCompressor.get_value_from_registry(layout)
    for module, own in modules(folder, ".weight_scale"):
        yield module, compressor.decompress(own, chosen)["weight"]


def compressed_tensors_act_order(source: str, folder: Path, group_size: int) -> Weights:
    """The order is random, and each scale is its group's largest magnitude."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor, PackedQuantizationCompressor

    arguments = quantization.QuantizationArgs(num_bits=4, group_size=group_size, actorder="group")
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    model = transformers.AutoModelForCausalLM.from_pretrained(source, torch_dtype=torch.float16)
    quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_g_idx")):
        order = torch.randperm(layer.in_features)
        layer.weight_g_idx.data = (order.argsort() // group_size).int()
        groups = layer.weight.data[:, order].unflatten(1, (-1, group_size))
        layer.weight_scale.data = groups.abs().amax(dim=2) / 7.5
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    model.save_pretrained(folder, state_dict=compressor.compress(model))
    compressor.update_config(folder)
    for module, own in modules(folder, ".weight_scale"):
        yield module, PackedQuantizationCompressor().decompress_weight(own, arguments)


def transformers_fp8(source: str, folder: Path, group_size: int) -> Weights:
    """Its quantiser asks for a GPU, so this calls the quantiser's two conversions itself."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    model.config.quantization_config = transformers.FineGrainedFP8Config(
        weight_block_size=(group_size, group_size)
    )
    quantizer = SimpleNamespace(quantization_config=model.config.quantization_config)
    tensors = {name: parameter.data for name, parameter in model.named_parameters()}
    tensors |= Fp8Quantize(quantizer).convert({k: v for k, v in tensors.items() if "_proj." in k})
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    for module, own in modules(folder, ".weight_scale_inv"):
        yield (
            module,
            Fp8Dequantize(quantizer)._dequantize_one(own["weight"], own["weight_scale_inv"]),
        )


# The environment that each needs, and its writer.
RECIPES: dict[str, tuple[str, Callable[[str, Path, int], Weights]]] = {
    "awq": ("autoawq", autoawq),
    "gptq": ("gptqmodel", partial(gptqmodel, bits=4, desc_act=False)),
    "gptq-act-order": (
        "gptqmodel",
        partial(gptqmodel, bits=4, desc_act=True, act_group_aware=False, sym=False),
    ),
    "gptq-v2-mixed": (
        "gptqmodel",
        partial(
            gptqmodel,
            bits=8,
            sym=False,
            format="gptq_v2",
            dynamic={r"+:.*(k|up)_proj": {"bits": 2}, r"-:.*v_proj": {}},
        ),
    ),
    "gptq-3-bit": (
        "gptqmodel",
        partial(gptqmodel, bits=3, sym=False, group_size=-1, act_group_aware=False),
    ),
    "fp8-blocks": ("gptqmodel", transformers_fp8),
    "ct-w8a8": ("llmcompressor", partial(llmcompressor, scheme="W8A8")),
    "ct-w8a16": ("llmcompressor", partial(llmcompressor, scheme="W8A16")),
    "ct-w4a16": ("llmcompressor", partial(llmcompressor, scheme="W4A16")),
    "ct-w4a16-asymmetric": ("llmcompressor", partial(llmcompressor, scheme="W4A16_ASYM")),
    "ct-w4a16-act-order": ("autoawq", compressed_tensors_act_order),
    "ct-fp8": ("llmcompressor", partial(llmcompressor, scheme="FP8")),
    "ct-fp8-dynamic": ("llmcompressor", partial(llmcompressor, scheme="FP8_DYNAMIC")),
    "ct-fp8-blocks": ("llmcompressor", partial(llmcompressor, scheme="FP8_BLOCK")),
}


def digest(weight: torch.Tensor) -> str:
    """Of the values in their own type, with -0 as 0."""
    values = (weight.detach().float() + 0).contiguous().numpy()
    return f"{str(weight.dtype).removeprefix('torch.')} {hashlib.sha256(values).hexdigest()[:32]}"


if __name__ == "__main__":
    recipe, source, target, size = sys.argv[1:]
    torch.manual_seed(0)
    digests = {name: digest(w) for name, w in RECIPES[recipe][1](source, Path(target), int(size))}
    Path(target, "dequantized.json").write_text(json.dumps(digests, indent=1) + "\n")

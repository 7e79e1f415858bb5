"""The usual quantised forms of published checkpoints, written here from the formats' definitions.

Each writer gives a matrix's stored tensors, and the dequantised matrix.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

from tests.models import published
from tests.models.published.configs import CONFIGS
from tests.quantization import support
from tests.support import in_process, oracle
from tests.support.families import assert_equals_transformers

BF16 = torch.bfloat16
# Two blocks or groups of 128 along most inputs.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "hidden_size_per_layer_input": 128}
SIZES |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}


def fp8(weight, block, scale_name, scale_type=BF16):
    """A block's size of None stands for the whole dimension."""
    rows, columns = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = (blocks.abs().amax(dim=(1, 3), keepdim=True) / 440).to(scale_type)
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    stored = {"weight": codes.view(weight.shape), scale_name: scales[:, 0, :, 0]}
    return stored, (codes.float() * scales).view(weight.shape)


def fp8_with_static_inputs(weight):
    stored, exact = fp8(weight, (None, None), "weight_scale_inv")
    stored["weight_scale_inv"] = stored["weight_scale_inv"].squeeze()
    return stored | {"activation_scale": torch.tensor(0.07, dtype=BF16)}, exact


def int4(weight, size, is_symmetric, scale_type):
    """The codes, the scales and the zero points, with a row for each output; then the matrix."""
    groups = weight.unflatten(1, (-1, size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((2 * high.maximum(-low) if is_symmetric else high - low) / 15).to(scale_type)
    zeros = torch.full_like(low, 8) if is_symmetric else (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    exact = ((codes - zeros) * scales).flatten(1)
    return codes.flatten(1), scales[..., 0], zeros[..., 0], exact


def words(codes, order=range(8)):
    """Eight of a row's codes in each int32. `order` says which code each nibble has."""
    nibbles = codes.long().unflatten(1, (-1, 8))[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(dim=2).int()


def gptq(weight):
    codes, scales, zeros, exact = int4(weight, 128, True, torch.float16)
    stored = {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "scales": scales.T}
    return stored | {"g_idx": torch.arange(weight.shape[1]).int() // 128}, exact


def awq(weight):
    codes, scales, zeros, exact = int4(weight, 128, False, torch.float16)
    pack = partial(words, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, exact


def packed(weight, is_symmetric=True, has_shape=True):
    codes, scales, zeros, exact = int4(weight, 32, is_symmetric, BF16)
    stored = {"weight_packed": words(codes), "weight_scale": scales}
    stored |= {"weight_shape": torch.tensor(weight.shape)} if has_shape else {}
    return stored | ({} if is_symmetric else {"weight_zero_point": words(zeros.T).T}), exact


def mxfp4(weight):
    """gpt-oss's plain experts are [inputs, outputs], and its quantised ones the reverse."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    groups = weight.T.unflatten(1, (-1, 32))
    exponents = groups.abs().amax(dim=2, keepdim=True).log2().floor() - 2
    steps = torch.bucketize(
        (groups.abs() / 2**exponents).contiguous(), (sizes[1:] + sizes[:-1]) / 2
    )
    codes = (steps + 8 * (groups < 0)).byte()
    stored = {"weight_blocks": codes[..., ::2] | codes[..., 1::2] << 4}
    stored["weight_scales"] = (exponents[..., 0] + 127).byte()
    return stored, (groups.sign() * sizes[steps] * 2**exponents).flatten(1).T


def compressed(layout, inputs=None, **weights):
    group = {"format": layout, "targets": ["Linear"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group | {"input_activations": inputs}},
        "quantization_status": "compressed",
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }


class Form(NamedTuple):
    """A quantised form of a checkpoint. Octavo tells plain modules by their tensors."""

    settings: dict
    write: Callable
    plain: str  # matches the modules that stay plain, besides towers, embeddings, head and routers
    is_stacked: bool = False  # whether a layer's experts stay in two stacks

    def quantizes(self, module):
        return not re.search(f"{_ALWAYS_PLAIN}|{self.plain}", module)


_ALWAYS_PLAIN = r"visual|vision|audio|projector|embed_tokens|lm_head|mtp\.fc|router|[._]gate$"
_SMALL_GATES = r"in_proj_(a|b|ba)$"
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FP8 |= {"weight_per_tensor": False, "act_per_tensor": False}
_STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_GPTQ |= {"dynamic": {f"-:.*{word}.*": {} for word in ("attn", "shared_expert", "mtp", "visual")}}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}
_PER_TOKEN = _FLOAT8 | {"strategy": "token", "dynamic": True}
_DYNAMIC = compressed("float-quantized", _PER_TOKEN, strategy="channel", **_FLOAT8)
_w4a16 = partial(
    compressed, "pack-quantized", type="int", num_bits=4, strategy="group", group_size=32
)
_blocks = partial(fp8, block=(128, 128), scale_name="weight_scale_inv")
FORMS = {
    "fp8-blocks": Form(_FP8, _blocks, _SMALL_GATES),
    "fp8-blocks-experts": Form(_FP8, _blocks, "attn|shared_expert"),
    "fp8-blocks-stacked": Form(_FP8, partial(_blocks, scale_type=torch.float32), "in_proj", True),
    "fp8-static": Form(_STATIC, fp8_with_static_inputs, "^$"),
    "fp8-dynamic": Form(
        _DYNAMIC, partial(fp8, block=(1, None), scale_name="weight_scale"), "linear_attn|mtp"
    ),
    "gptq": Form(_GPTQ, gptq, "attn|shared_expert|mtp"),
    "gptq-all": Form(_GPTQ | {"dynamic": None}, gptq, f"{_SMALL_GATES}|mtp"),
    # The first layer is plain, so one model has both plain and quantised experts.
    "awq": Form(_AWQ, awq, r"attn|shared_expert|mtp|layers\.0\."),
    "awq-all": Form(_AWQ, awq, f"{_SMALL_GATES}|mtp"),
    "w4a16": Form(_w4a16(symmetric=True), packed, f"{_SMALL_GATES}|mtp"),
    "w4a16-zeros": Form(
        _w4a16(symmetric=False), partial(packed, is_symmetric=False), f"{_SMALL_GATES}|mtp"
    ),
    "w4a16-stacked": Form(_w4a16(symmetric=True), partial(packed, has_shape=False), "mlp", True),
    "mxfp4": Form(CONFIGS["gpt-oss-20b"]["quantization_config"], mxfp4, "self_attn", True),
}


def quantized(form, tensors):
    """The tensors that the form stores, and the dequantised tensors."""
    stored, exact = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if not form.quantizes(module):
            continue
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            parts, matrices = zip(*map(form.write, tensor.float()), strict=True)
            own = {
                name + kind.removeprefix("weight"): torch.stack([part[kind] for part in parts])
                for kind in parts[0]
            }
            exact[name] = torch.stack(matrices)
        elif tensor.ndim == 2 and name != module:
            parts, exact[name] = form.write(tensor.float())
            own = {f"{module}.{kind}": part for kind, part in parts.items()}
        else:
            continue
        del stored[name]
        stored |= own
    return stored, exact


def restacked(separate, layout):
    """The tensors with their experts stacked as in `layout`, for transformers."""

    def stack(name):
        module, _, kind = name.rpartition(".")
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        experts = (f"{module}.{index}" for index in range(len(layout[name])))
        return torch.stack(
            [torch.cat([separate[f"{e}.{k}.weight"] for k in kinds]) for e in experts]
        )

    return {name: separate[name] if name in separate else stack(name) for name in layout}


def write(folder, name, form):
    """Writes the quantised checkpoint, and a plain checkpoint with the same weights."""
    config, plain = published.small(name, **SIZES)
    stored, exact = quantized(
        form, plain if form.is_stacked else published.with_separate_experts(plain)
    )
    assert sum(each.dtype not in (BF16, torch.float32) for each in stored.values()) >= 3
    return (
        published.write(folder / "stored", config | {"quantization_config": form.settings}, stored),
        published.write(folder / "exact", config, restacked(exact, plain)),
    )


FAST = [
    ("Qwen3.5-4B", "fp8-blocks"),
    ("Qwen3.5-122B-A10B", "gptq"),
    ("Qwen3.5-122B-A10B", "awq"),
    ("gemma-4-26B-A4B", "w4a16-stacked"),
    ("gpt-oss-20b", "mxfp4"),
    ("Ministral-3-3B", "fp8-static"),
]
_OF_ANY_MODEL = ["fp8-dynamic", "gptq-all", "awq-all", "w4a16"]
_OTHERS = {
    "Qwen3.6-27B": [*_OF_ANY_MODEL, "fp8-blocks", "gptq", "awq", "w4a16-zeros"],
    "Qwen3.5-122B-A10B": [*_OF_ANY_MODEL, "fp8-blocks", "fp8-blocks-stacked", "w4a16-zeros"],
    "Qwen3.8-2.4T-A95B": ["fp8-blocks-experts"],
    "Qwen3-Next-80B-A3B": [*_OF_ANY_MODEL, "fp8-blocks"],
    "gemma-4-E2B": _OF_ANY_MODEL,
    "gemma-4-12B": ["fp8-dynamic", "w4a16"],
    "gemma-4-26B-A4B": _OF_ANY_MODEL,
    "gemma-4-31B": [*_OF_ANY_MODEL, "fp8-blocks"],
    "Ministral-3-3B": _OF_ANY_MODEL,
    "Olmo-3-7B": _OF_ANY_MODEL,
    "SmolLM3-3B": _OF_ANY_MODEL,
}
SLOW = [
    pytest.param(name, form, marks=pytest.mark.slow) for name in _OTHERS for form in _OTHERS[name]
]


def with_rounded_inputs(folder, form):
    """transformers' model, with each 32 inputs of a quantised module rounded to 8 bits."""

    def rounded(x):
        groups = x.unflatten(-1, (-1, 32))
        scales = groups.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
        return ((groups / scales).round() * scales).flatten(-2)

    model = oracle.load(folder, torch.float32)
    for name, module in model.named_modules():
        is_experts = name.endswith(".experts")
        if (is_experts or isinstance(module, torch.nn.Linear)) and form.quantizes(name):
            module.register_forward_pre_hook(lambda _, given: (rounded(given[0]), *given[1:]))
            if is_experts:
                module._apply_gate = lambda x, gate=module._apply_gate: rounded(gate(x))
    return model


@pytest.mark.parametrize(("name", "form"), FAST + SLOW)
def test_answers_equal_those_of_transformers_on_the_dequantised_weights(name, form, tmp_path):
    stored, exact = write(tmp_path, name, FORMS[form])
    assert_equals_transformers(stored, expected_folder=exact, backend="reference")
    # The C++ kernels round their inputs: to 16 bits for 8-bit weights, and to 8 for narrow ones.
    if "fp8" in form:
        assert support.errors(stored, exact, backend="cpu").max() < 0.001
        return
    prompt = support.PROMPT
    tokens, ours = in_process.Worker(stored, backend="cpu").generate(prompt, 30)
    with torch.no_grad():
        logits = with_rounded_inputs(exact, FORMS[form])(torch.tensor([prompt + tokens])).logits
    expected, theirs = (
        each[range(len(tokens)), tokens]
        for each in (
            oracle.logprobs(exact, prompt, tokens),
            logits[0, len(prompt) - 1 : -1].log_softmax(dim=1),
        )
    )
    assert (torch.tensor(ours) - expected).abs().mean() < 2 * (theirs - expected).abs().mean()

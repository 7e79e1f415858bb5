"""What a checkpoint's `quantization_config` says. The scheduler checks it; workers follow it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from octavo_common.errors import FatalError, check_one_of

ON_LOAD = ("int8", "int4", "fp8")  # the choices of `--quantization`
BITS = (2, 3, 4, 5, 6, 8)
_LAYOUTS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
    "dense",
)


@dataclass(frozen=True)
class Scheme:
    """The quantisation settings that a reader cannot infer from a layer's tensors."""

    method: str  # one of METHODS
    # The (outputs, inputs) that may share a scale, besides a row or the whole matrix.
    blocks: tuple[tuple[int, int], ...] = ()
    quantizes_inputs: bool = False
    zeros_are_less_one: bool = False  # as in GPTQ's first format


def scheme_of(config: Mapping[str, Any]) -> Scheme | None:
    """None for an unquantised checkpoint. Raises FatalError for one that no worker can read."""
    if not (settings := config.get("quantization_config")):
        # Early versions of compressed-tensors wrote this key, also for sparse unquantised models.
        settings = config.get("compression_config")
        if not isinstance(settings, dict) or not settings.get("config_groups"):
            return None
    try:
        if not (method := settings.get("quant_method")):
            raise FatalError(f"config.json names no quant_method, such as {', '.join(METHODS)}")
        check_one_of("quantisation", _word(method), METHODS)
        return METHODS[_word(method)](settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FatalError(
            f"the quantization_config in config.json is not valid: {error!r}"
        ) from error


def _word(value: object) -> str:
    return str(value).lower()


def _blocks(outputs: Any, inputs: Any) -> tuple[tuple[int, int], ...]:
    """A size of -1 or None stands for a whole row, which needs no entry."""
    return ((int(outputs), int(inputs)),) if inputs and min(int(outputs), int(inputs)) > 0 else ()


def _awq(settings: Mapping[str, Any]) -> Scheme:
    check_one_of(
        "AWQ version", _word(settings.get("version") or settings.get("format") or "gemm"), ["gemm"]
    )
    check_one_of("number of AWQ bits", settings.get("bits", 4), [4])
    return Scheme("awq", _blocks(1, settings.get("group_size", 128)))


def _gptq(settings: Mapping[str, Any]) -> Scheme:
    layout = _word(settings.get("checkpoint_format") or settings.get("format") or "gptq")
    layout = "marlin" if settings.get("is_marlin_format") else layout
    check_one_of("GPTQ format", layout, ["gptq", "gptq_v2"])
    check_one_of("number of GPTQ bits", settings["bits"], [2, 3, 4, 8])
    _refuse_if_set(settings, "adapter", "rotation")
    blocks = _blocks(1, settings.get("group_size", 128))
    return Scheme("gptq", blocks, zeros_are_less_one=layout == "gptq")


def _fp8(settings: Mapping[str, Any]) -> Scheme:
    check_one_of("FP8 format", _word(settings.get("fmt") or "e4m3"), ["e4m3"])
    return Scheme(
        "fp8", _blocks(*settings.get("weight_block_size") or (1, -1)), quantizes_inputs=True
    )


def _modelopt(settings: Mapping[str, Any]) -> Scheme:
    algorithm = (settings.get("quantization") or settings).get("quant_algo")
    check_one_of("ModelOpt quantisation", algorithm, ["FP8", "FP8_PER_CHANNEL_PER_TOKEN"])
    return Scheme("fp8", quantizes_inputs=True)


def _mxfp4(settings: Mapping[str, Any]) -> Scheme:
    return Scheme("mxfp4")


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    _refuse_if_set(settings, "transform_config")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    check_one_of("sparsity format", sparsity, ["dense"])
    groups = [g for g in (settings.get("config_groups") or {}).values() if g.get("weights")]
    for each in (settings, *groups):
        check_one_of("compressed-tensors format", each.get("format") or "dense", _LAYOUTS)
    blocks: tuple[tuple[int, int], ...] = ()
    for weights in (group["weights"] for group in groups):
        bits = BITS if weights.get("type", "int") == "int" else [8]
        check_one_of(f"number of {weights.get('type', 'int')} bits", weights["num_bits"], bits)
        block = weights.get("block_structure") or (1, weights.get("group_size"))
        blocks += _blocks(*block.split("x") if isinstance(block, str) else block)
    quantizes_inputs = any(group.get("input_activations") for group in groups)
    return Scheme("compressed-tensors", blocks, quantizes_inputs)


def _refuse_if_set(settings: Mapping[str, Any], *keys: str) -> None:
    for key in filter(settings.get, keys):
        raise FatalError(f"the quantization_config has a {key}, which is not supported")


METHODS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}

"""Makes a config.json and a generation_config.json out of a GGUF file's header."""

from typing import Any

import numpy as np

from octavo_common import families, gguf_names
from octavo_common.errors import FatalError, check_one_of
from octavo_common.gguf_header import Header
from octavo_scheduler.frontend.gguf.metadata import Metadata

_YARN = {
    "original_context_length": ("original_max_position_embeddings", int),
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
    "yarn_truncate": ("truncate", bool),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file has room for few end tokens, and so llama.cpp knows the usual ones by their spelling.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>")


def model_settings(header: Header) -> dict[str, Any]:
    """The settings that a config.json would have."""
    general = Metadata(header.metadata, "general.")
    check_one_of("kind of GGUF file", general.get("type", str, "model"), ["model"])
    architecture = general.get("architecture", str)
    check_one_of("GGUF architecture", architecture, gguf_names.ARCHITECTURES)
    keys = Metadata(header.metadata, f"{architecture}.")
    if keys.get("pooling_type", int, 0) or not keys.get("attention.causal", bool, True):
        raise FatalError("it is an embedding model, which is not supported")
    gguf_names.rename(architecture, header.tensors)
    layers = len({name.split(".")[1] for name in header.tensors if name.startswith("blk.")})
    if layers != (count := keys.size("block_count")):
        raise FatalError(f"it has the tensors of {layers} layers, but a block_count of {count}")
    if not (embedding := header.tensors.get("token_embd.weight")):
        raise FatalError("it has no tensor token_embd.weight")
    settings: dict[str, Any] = {
        "model_type": architecture,
        "vocab_size": embedding.shape[0],
        "hidden_size": keys.size("embedding_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": keys.size("attention.head_count"),
        "max_position_embeddings": keys.size("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    gguf = gguf_names.ARCHITECTURES[architecture]
    if "rope_parameters" in families.by_model_type()[architecture].settings:
        settings |= _llama_settings(header, keys)
    if gguf.windowed_type and (window := keys.get("attention.sliding_window", int, 0)):
        settings |= {"model_type": gguf.windowed_type, "sliding_window": window}
    settings |= {name: keys.size(key) for name, key in gguf.sizes.items()}
    return settings | {name: keys.get(key, float) for name, key in gguf.floats.items()}


def _llama_settings(header: Header, keys: Metadata) -> dict[str, Any]:
    """The settings that all families with Llama's attention and MLP have."""
    heads = keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        check_one_of(key, keys.size(key, head_size), [head_size])
    return {
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rope_parameters": _rope(keys),
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }


def _rope(keys: Metadata) -> dict[str, Any]:
    rope: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": keys.get("rope.freq_base", float, 10000.0),
    }
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 1.0))
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind == "none" or factor in (0, 1):
        return rope
    check_one_of("RoPE kind", kind, ["linear", "yarn"])
    for key in ("attn_factor", "yarn_ext_factor"):
        check_one_of(f"rope.scaling.{key}", keys.get(f"rope.scaling.{key}", float, 1.0), [1.0])
    rope |= {"rope_type": kind, "factor": factor}
    for key, (name, of_type) in _YARN.items():
        if f"rope.scaling.{key}" in keys.values and kind == "yarn":
            rope[name] = keys.get(f"rope.scaling.{key}", of_type)
    return rope


def rope_factors(header: Header, head_size: int) -> list[float]:
    """What to divide each of RoPE's frequencies by. The list is empty if the file has none."""
    if not (info := header.tensors.get(gguf_names.ROPE_FACTORS)):
        return []
    if (info.type, info.shape) != ("F32", (head_size // 2,)):
        raise FatalError(f"its {gguf_names.ROPE_FACTORS} is not {head_size // 2} floats")
    return [
        float(each) for each in np.fromfile(info.file, "<f4", head_size // 2, offset=info.start)
    ]


def generation_settings(header: Header) -> dict[str, Any]:
    """The settings that a generation_config.json would have."""
    keys = Metadata(header.metadata, "tokenizer.ggml.")
    tokens = keys.get("tokens", list, [])
    ends: list[Any] = [tokens.index(token) for token in _END_TOKENS if token in tokens]
    ends += [keys.values.get(f"{kind}_token_id") for kind in ("eom", "eot", "eos")]
    sampling = Metadata(header.metadata, "general.sampling.").values
    settings = {name: sampling[key] for key, name in _SAMPLING.items() if key in sampling}
    return settings | {"eos_token_id": ends}

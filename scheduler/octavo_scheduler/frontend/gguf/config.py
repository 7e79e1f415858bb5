"""Makes a config.json and a generation_config.json out of a GGUF file's header."""

from typing import Any

import numpy as np
from gguf import TokenType

from octavo_common import families, gguf_names
from octavo_common.errors import FatalError, check_one_of
from octavo_common.gguf_header import Header
from octavo_scheduler.frontend.gguf.metadata import Metadata
from octavo_scheduler.frontend.gguf.settings import BY_ARCHITECTURE

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file has room for few end tokens, and so llama.cpp knows the usual ones by their spelling.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|call|>", "<|return|>"),
)
_END_TOKENS_OR_TEXT = ("</s>", "<eos>")  # in some vocabularies these are tags like any other
# Keys that change the result, in ways that Octavo does not follow.
_UNFOLLOWED = ("attn_logit_softcapping", "expert_gating_func", "expert_weights_scale")


def model_settings(header: Header) -> dict[str, Any]:
    """The settings that a config.json would have."""
    general = Metadata(header.metadata, "general.")
    check_one_of("kind of GGUF file", general.get("type", str, "model"), ["model"])
    architecture = gguf_names.architecture_of(header)
    keys = Metadata(header.metadata, f"{architecture}.")
    if keys.get("pooling_type", int, 0) or not keys.get("attention.causal", bool, True):
        raise FatalError("it is an embedding model, which is not supported")
    for key in ["prism.hadamard.version", *(f"{architecture}.{key}" for key in _UNFOLLOWED)]:
        if header.metadata.get(key):
            raise FatalError(f"it sets {key}, which is not supported")
    count = keys.size("block_count")
    blocks = {name.split(".")[1] for name in header.tensors if name.startswith("blk.")}
    layers = count - keys.get("nextn_predict_layers", int, 0)
    gguf_names.rename(header, layers)
    if not 0 < layers <= len(blocks) <= count:
        raise FatalError(
            f"it has the tensors of {len(blocks)} layers, but a block_count of {count}"
        )
    if not (embedding := header.tensors.get("token_embd.weight")):
        raise FatalError("it has no tensor token_embd.weight")
    return {
        "model_type": gguf_names.ARCHITECTURES[architecture].model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": keys.size("embedding_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": keys.size("attention.head_count"),
        "max_position_embeddings": keys.size("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": None,
        "eos_token_id": None,
    } | BY_ARCHITECTURE[architecture](header, keys, layers)


def add_rope_factors(header: Header, settings: dict[str, Any]) -> None:
    """Adds the file's divisors of RoPE's frequencies, if any, to the completed settings.

    Where layers are of two kinds, only those with full attention, such as the last, have divisors.
    """
    family = families.of(settings)
    if not (info := header.tensors.get(gguf_names.ROPE_FACTORS)):
        return
    count = family.head_size(family.num_layers - 1) // 2
    if (info.type, info.shape) != ("F32", (count,)) or "rope_parameters" not in settings:
        raise FatalError(f"its {gguf_names.ROPE_FACTORS} is not {count} floats")
    rope = settings["rope_parameters"].get("full_attention", settings["rope_parameters"])
    rope["frequency_factors"] = np.fromfile(info.file, "<f4", count, offset=info.start).tolist()


def generation_settings(header: Header) -> dict[str, Any]:
    """The settings that a generation_config.json would have."""
    keys = Metadata(header.metadata, "tokenizer.ggml.")
    tokens = keys.get("tokens", list, [])
    ids = {token: index for index, token in enumerate(tokens)}
    types = dict(enumerate(keys.get("token_type", list, [])))
    template = str(header.metadata.get("tokenizer.chat_template"))
    spelled = [token for token in _END_TOKENS if token in ids] + [
        token
        for token in _END_TOKENS_OR_TEXT
        if token in ids and (types.get(ids[token]) == TokenType.CONTROL or token in template)
    ]
    if "<|return|>" in spelled and "<|end|>" in spelled:  # in Harmony, an answer goes on after it
        spelled.remove("<|end|>")
    ends: list[Any] = [ids[token] for token in spelled]
    ends += [keys.values.get(f"{kind}_token_id") for kind in ("eom", "eot", "eos")]
    sampling = Metadata(header.metadata, "general.sampling.").values
    settings = {name: sampling[key] for key, name in _SAMPLING.items() if key in sampling}
    return settings | {"eos_token_id": ends}

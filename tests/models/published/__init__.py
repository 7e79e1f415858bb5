"""Small random checkpoints with the settings and the tensor names of published checkpoints."""

import json
import math
import re
from copy import deepcopy
from functools import cache

import torch
import transformers
from safetensors.torch import save_file

from tests.models.published.configs import CONFIGS
from tests.support import checkpoints

# The sizes of heads, and the number of heads that share a key, stay as published.
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "hidden_size_per_layer_input": 32,
    "max_position_embeddings": checkpoints.MAX_LEN,
    "sliding_window": 20,
    "vocab_size": checkpoints.VOCAB_SIZE,
    "vocab_size_per_layer_input": checkpoints.VOCAB_SIZE,
    "bos_token_id": checkpoints.BOS,
    "eos_token_id": checkpoints.EOS,
    "pad_token_id": 0,
}
_HEADS = (
    ("num_attention_heads", "num_key_value_heads", "num_global_key_value_heads"),
    ("linear_num_key_heads", "linear_num_value_heads"),
)
_TOWER = dict.fromkeys(("depth", "num_hidden_layers", "num_heads", "num_attention_heads"), 1)
_TOWER |= {"num_key_value_heads": 1, "position_embedding_size": 4, "num_position_embeddings": 4}
_TOWER |= dict.fromkeys(("hidden_size", "intermediate_size", "head_dim", "out_hidden_size"), 8)
_TOWER |= dict.fromkeys(("output_proj_dims", "mm_embed_dim", "audio_embed_dim"), 8)
# From transformers' names to the published names.
_RENAMES = {
    "mistral3": [
        (r"^model\.language_model\.", "language_model.model."),
        (r"^lm_head\.", "language_model.lm_head."),
        (r"^model\.", ""),
    ],
    "gemma4_unified": [
        (r"embed_vision\.(patch_|pos_)", r"vision_embedder.\1"),
        (r"\.multimodal_embedder\.", "."),
    ],
}


def text_of(config):
    return config.get("text_config", config)


def empty_model(config):
    """transformers' model of a config.json, with no weights."""
    settings = deepcopy({k: v for k, v in config.items() if k != "quantization_config"})
    kind = getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        return kind(transformers.AutoConfig.for_model(**settings))


def small_config(name, **sizes):
    """The published config of the unquantised model, with small sizes."""
    config = deepcopy(CONFIGS[name])
    config.pop("quantization_config", None)
    text = text_of(config)
    text |= {key: size for key, size in (_SIZES | sizes).items() if text.get(key)}
    for group in _HEADS:
        counts = {key: text[key] for key in group if text.get(key)}
        divisor = math.gcd(*counts.values()) if len(set(counts.values())) > 1 else 8
        text |= {key: count // divisor for key, count in counts.items()}
    for key in text.keys() & {"num_experts", "num_local_experts"}:
        if text[key]:
            text[key] = 2 + (text.get("top_k_experts") or text["num_experts_per_tok"])
    for rope in filter(None, map(text.get, ("rope_parameters", "rope_scaling"))):
        if "factor" in rope:
            rope["original_max_position_embeddings"] = 16
            text["max_position_embeddings"] = int(16 * rope["factor"])
    _keep_few_layers(text)
    for tower in filter(None, map(config.get, ("vision_config", "audio_config"))):
        tower |= _TOWER
    return config


def _keep_few_layers(text):
    """Keeps a layer of each kind, and another of each kind if some layers share keys."""
    kinds = list(dict.fromkeys(text.get("layer_types", ())))
    text["num_hidden_layers"] = 4
    if len(kinds) == 2:
        is_sharing = bool(text.get("num_kv_shared_layers"))
        text["layer_types"] = kinds * (1 + is_sharing)
        text["num_hidden_layers"] = len(text["layer_types"])
        if is_sharing:
            text["num_kv_shared_layers"] = 2
    for key in text.keys() & {"layer_types", "no_rope_layers"}:
        text[key] = text[key][:4]


@cache
def _small(name, sizes):
    config = small_config(name, **dict(sizes))
    model, generator = empty_model(config), torch.Generator().manual_seed(0)
    tensors = {}
    for key, empty in model.state_dict().items():
        if key != "lm_head.weight" or not text_of(config).get("tie_word_embeddings"):
            published = key
            for pattern, replacement in _RENAMES.get(config["model_type"], ()):
                published = re.sub(pattern, replacement, published)
            tensors[published] = _random(key, empty.shape, generator)
    if config["model_type"] == "qwen3_next":
        tensors = with_separate_experts(tensors)
    return config, tensors | _spare_tensors(config, tensors)


def small(name, **sizes):
    """The config and the tensors of a small unquantised checkpoint."""
    config, tensors = _small(name, tuple(sizes.items()))
    return deepcopy(config), dict(tensors)


def _random(name, shape, generator):
    values = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        values *= shape[-1] ** -0.5
    elif name.endswith("A_log"):  # so that some heads remember for hundreds of tokens
        values = torch.linspace(-6, 0, len(values))
    elif name.endswith(("q_norm.weight", "k_norm.weight")):  # Gemma 4 has no other scale
        values = 0.3 + 0.05 * values
    else:
        values = name.endswith(("weight", "scale", "scalar")) + 0.15 * values
    is_float32 = name.endswith(("A_log", "linear_attn.norm.weight"))  # as in Qwen3.5
    return values if is_float32 else values.bfloat16()


def _spare_tensors(config, tensors):
    """The tensors that a published checkpoint has, and transformers' model does not."""
    text, spare = text_of(config), {}
    count, shared = text["num_hidden_layers"], text.get("num_kv_shared_layers")
    if "qwen" in config["model_type"]:  # the head that predicts further tokens
        for name, tensor in with_separate_experts(tensors).items():
            if match := re.fullmatch(rf"model\.(language_model\.)?layers\.{count - 1}\.(.*)", name):
                spare[f"mtp.layers.0.{match[2]}"] = tensor
        width = text["hidden_size"]
        spare["mtp.fc.weight"] = torch.ones(width, 2 * width).bfloat16()
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            spare[f"mtp.{norm}.weight"] = torch.ones(width).bfloat16()
    for layer in range(count - shared, count) if shared else ():
        for module in ("k_proj", "v_proj", "k_norm"):
            name = f"model.language_model.layers.{{}}.self_attn.{module}.weight".format
            spare[name(layer)] = -tensors[name(layer - shared)]
    return spare


def with_separate_experts(tensors):
    """Three matrices for each expert, in place of two stacks for each layer."""
    separate = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if not module.endswith(".experts"):
            separate[name] = tensor
            continue
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for index, matrix in enumerate(tensor):
            for own, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                separate[f"{module}.{index}.{own}.weight"] = part
    return separate


@cache
def _tokenizer():
    return transformers.TokenizersBackend(
        tokenizer_object=checkpoints.byte_level_tokenizer(), bos_token="<s>", eos_token="</s>"
    )


def write(folder, config, tensors):
    """Writes two shards, named as Qwen3.5's are. A layer's tensors are spread over both."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = {name: files[place % 2] for place, name in enumerate(sorted(tensors))}
    for file in files:
        own = [name for name in tensors if index[name] == file]
        save_file({name: tensors[name].contiguous().clone() for name in own}, folder / file)
    listing = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    _tokenizer().save_pretrained(folder)
    return folder

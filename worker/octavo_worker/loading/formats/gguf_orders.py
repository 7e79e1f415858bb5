"""Where llama.cpp's converter puts rows and columns. Functions give each one's stored index."""

import torch
from torch import Tensor

from octavo_common.families.family import Config
from octavo_common.gguf_names import Architecture

_A_ROW_A_HEAD = (".in_proj_a.weight", ".in_proj_b.weight", ".A_log", ".dt_bias")
_ENDING_IN_VALUES = (".in_proj_qkv.weight", ".in_proj_z.weight", ".conv1d.weight")


def of_rows(name: str, count: int, config: Config, architecture: Architecture) -> Tensor | None:
    """None if the tensor's `count` rows are in transformers' order."""
    if architecture.interleaves_rope and (".q_proj." in name or ".k_proj." in name):
        # The file has RoPE's pairs side by side, and transformers has a head's halves.
        return torch.arange(count).view(-1, config["head_dim"] // 2, 2).mT.flatten()
    if not name.endswith((*_A_ROW_A_HEAD, *_ENDING_IN_VALUES)):
        return None
    size = 1 if name.endswith(_A_ROW_A_HEAD) else config["linear_value_head_dim"]
    if (values := _value_heads(config, size)) is None:
        return None
    first = count - len(values)
    return torch.cat([torch.arange(first), first + values])


def of_columns(name: str, config: Config) -> Tensor | None:
    if not name.endswith(".linear_attn.out_proj.weight"):
        return None
    return _value_heads(config, config["linear_value_head_dim"])


def _value_heads(config: Config, size: int) -> Tensor | None:
    """The file has every key head's first value head, then every second one, and so on."""
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if key_heads == value_heads:
        return None
    return torch.arange(value_heads * size).view(-1, key_heads, size).transpose(0, 1).flatten()

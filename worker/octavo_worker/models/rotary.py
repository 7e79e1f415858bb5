"""Rotary position embeddings (RoPE), and the ways of stretching them to longer contexts."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from octavo_common.errors import FatalError
from octavo_worker.models.base import Config


def rotary_table(config: Config, head_size: int, max_len: int) -> Tensor:
    """[positions, cosines and then sines], in float32."""
    rope = dict(config["rope_parameters"])
    if (kind := rope["rope_type"]) not in _KEPT_SHARE:
        raise FatalError(
            f"the RoPE kind {kind} is not supported; these are: {', '.join(_KEPT_SHARE)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise FatalError("RoPE on part of a head (partial_rotary_factor) is not supported")
    if kind == "default":
        rope["factor"] = 1
    elif rope.get("factor") is None:
        rope["factor"] = (
            config["max_position_embeddings"] / rope["original_max_position_embeddings"]
        )

    natural = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    kept = _KEPT_SHARE[kind](rope, natural).clamp(0, 1)
    frequencies = kept * natural + (1 - kept) * natural / rope["factor"]
    # Models are trained on angles rounded to float32. Their cosines are taken in float64, so that
    # the table is the same whatever its length and the thread count.
    angles = torch.outer(torch.arange(max_len).float(), frequencies).double().numpy()
    gain = _yarn_gain(rope) if kind == "yarn" else 1
    return torch.from_numpy(gain * np.hstack([np.cos(angles), np.sin(angles)])).float()


def _llama3(rope: Config, frequencies: Tensor) -> Tensor:
    turns = frequencies * rope["original_max_position_embeddings"] / math.tau
    kept: Tensor = (turns - rope["low_freq_factor"]) / (
        rope["high_freq_factor"] - rope["low_freq_factor"]
    )
    return kept


def _yarn(rope: Config, frequencies: Tensor) -> Tensor:
    count = len(frequencies)

    def index_with(turns: float) -> float:
        """Which frequency makes this many turns over the original context."""
        period = rope["original_max_position_embeddings"] / turns
        return count * math.log(period / math.tau, rope["rope_theta"])

    first, last = index_with(rope.get("beta_fast") or 32), index_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    return 1 - (torch.arange(count) - first) / (last - first or 0.001)


def _yarn_gain(rope: Config) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth


# Each kind slows frequencies by `factor`. They differ in how much of each they leave as it was.
_KEPT_SHARE: dict[str, Callable[[Config, Tensor], Tensor]] = {
    "default": lambda _, frequencies: torch.ones_like(frequencies),
    "linear": lambda _, frequencies: torch.zeros_like(frequencies),
    "llama3": _llama3,
    "yarn": _yarn,
}

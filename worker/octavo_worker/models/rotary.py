"""Rotary position embeddings (RoPE), with the scaling types that extend the context."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from octavo_worker.models.base import Config

_ROWS_AT_A_TIME = 4096  # the float64 values of a whole table would take five times its memory


def rotary_table(config: Config, head_size: int, max_len: int) -> Tensor:
    """Returns a float32 table [max_len, head_size]: each position's cosines, then its sines."""
    rope = dict(config["rope_parameters"])
    kind = rope["rope_type"]
    if kind == "default":
        rope["factor"] = 1
    elif rope.get("factor") is None:
        rope["factor"] = (
            config["max_position_embeddings"] / rope["original_max_position_embeddings"]
        )

    inv_freq = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    inv_freq /= torch.tensor(rope.get("frequency_factors", 1.0))  # GGUF has Llama 3's scaling so
    weights = EXTRAPOLATION_WEIGHTS[kind](rope, inv_freq).clamp(0, 1)
    frequencies = weights * inv_freq + (1 - weights) * inv_freq / rope["factor"]
    # The angles are float32, as in training. The cosines and sines are computed in float64, so
    # that their values do not depend on the table's length or on the number of threads.
    attention_factor = _yarn_attention_factor(rope) if kind == "yarn" else 1
    table = torch.empty(max_len, head_size)
    for positions in torch.split(torch.arange(max_len), _ROWS_AT_A_TIME):
        angles = torch.outer(positions.float(), frequencies).double().numpy()
        rows = attention_factor * np.hstack([np.cos(angles), np.sin(angles)])
        table[positions] = torch.from_numpy(rows).float()
    return table


def _llama3_weights(rope: Config, frequencies: Tensor) -> Tensor:
    """Llama 3's extrapolation weights: a ramp from low frequencies to high ones."""
    rotations = frequencies * rope["original_max_position_embeddings"] / math.tau
    weights: Tensor = (rotations - rope["low_freq_factor"]) / (
        rope["high_freq_factor"] - rope["low_freq_factor"]
    )
    return weights


def _yarn_weights(rope: Config, frequencies: Tensor) -> Tensor:
    """YaRN's extrapolation weights: a ramp down between the two correction dimensions."""
    count = len(frequencies)

    def correction_dim(rotations: float) -> float:
        """Returns the index of the frequency with this many rotations in the original context."""
        period = rope["original_max_position_embeddings"] / rotations
        return count * math.log(period / math.tau, rope["rope_theta"])

    low = correction_dim(rope.get("beta_fast") or 32)
    high = correction_dim(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * count - 1)
    return 1 - (torch.arange(count) - low) / (high - low or 0.001)


def _yarn_attention_factor(rope: Config) -> float:
    """Returns YaRN's multiplier for the cosines and sines, also called mscale."""
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    log_scale = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + log_scale * rope["mscale"]) / (1 + log_scale * rope["mscale_all_dim"]))
    return 1 + log_scale


# For each RoPE type, a function that gives each frequency a weight. At 1 the frequency is unchanged
# (extrapolation), at 0 it is divided by `factor` (interpolation), and in between it is a blend.
EXTRAPOLATION_WEIGHTS: dict[str, Callable[[Config, Tensor], Tensor]] = {
    "default": lambda _, frequencies: torch.ones_like(frequencies),
    "linear": lambda _, frequencies: torch.zeros_like(frequencies),
    "llama3": _llama3_weights,
    "yarn": _yarn_weights,
}

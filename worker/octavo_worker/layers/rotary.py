"""Rotary position embeddings (RoPE), with the scaling types that extend the context."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from octavo_common import architectures
from octavo_common.families.family import Config
from octavo_common.positions import PositionPolicy

_ROWS_AT_A_TIME = 4096  # the float64 values of a whole table would take five times its memory


class RotaryTables:
    """A model's tables of cosines and sines: one for each of its distinct RoPE settings.

    A table is float32, with a row for each position: its cosines, and then its sines. With
    LongRoPE, the rows of the short factors come first, and then those of the long ones.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._tables: list[tuple[Config, Tensor]] = []

    def table(self, rope: Config, head_size: int) -> Tensor:
        """The table for these settings. It is empty until `fill`."""
        rope = {**rope, "size": architectures.rotary_size(rope, head_size)}
        if all(known != rope for known, _ in self._tables):
            self._tables.append((rope, torch.empty(0, device=self._device)))
        return next(table for known, table in self._tables if known == rope)

    def fill(self, max_len: int) -> None:
        """Computes the tables in place, since the layers hold them."""
        for rope, table in self._tables:
            table.data = _table(dict(rope), self._config, max_len).to(self._device)


def _table(rope: dict[str, Any], config: Config, max_len: int) -> Tensor:
    kind = rope["rope_type"]
    if kind == "default":
        rope["factor"] = 1
    elif kind == "proportional":
        rope.setdefault("factor", 1)
    elif rope.get("factor") is None:
        rope["factor"] = (
            config["max_position_embeddings"] / rope["original_max_position_embeddings"]
        )
    size = rope["size"]
    periods = rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
    if kind == "longrope":
        lengths = {
            "short_factor": PositionPolicy.of(config).switch_len,
            "long_factor": max_len,
        }
        factor = _long_rope_attention_factor(rope)
        parts = [
            _rows(1 / (torch.tensor(rope[k]) * periods), n, factor) for k, n in lengths.items()
        ]
        return torch.cat(parts)

    inv_freq = 1.0 / periods
    inv_freq /= torch.tensor(rope.get("frequency_factors", 1.0))  # Llama 3's scaling, in GGUF
    weights = EXTRAPOLATION_WEIGHTS[kind](rope, inv_freq).clamp(0, 1)
    frequencies = weights * inv_freq + (1 - weights) * inv_freq / rope["factor"]
    if kind == "proportional":
        frequencies[int(rope.get("partial_rotary_factor", 1) * size // 2) :] = 0
    return _rows(frequencies, max_len, _yarn_attention_factor(rope) if kind == "yarn" else 1)


def _rows(frequencies: Tensor, count: int, attention_factor: float) -> Tensor:
    # The angles are float32, as in training. The cosines and sines are computed in float64, so
    # that their values do not depend on the table's length or on the number of threads.
    table = torch.empty(count, 2 * len(frequencies))
    for positions in torch.split(torch.arange(count), _ROWS_AT_A_TIME):
        angles = torch.outer(positions.float(), frequencies).double().numpy()
        rows = attention_factor * np.hstack([np.cos(angles), np.sin(angles)])
        table[positions] = torch.from_numpy(rows).float()
    return table


def _long_rope_attention_factor(rope: Config) -> float:
    """Returns LongRoPE's multiplier for the cosines and sines, both short and long."""
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    return math.sqrt(1 + math.log(max(rope["factor"], 1), rope["original_max_position_embeddings"]))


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


# For each other RoPE type, a function that gives each frequency a weight. At 1 the frequency is
# unchanged (extrapolation), at 0 it is divided by `factor` (interpolation), and
# in between it is a blend.
EXTRAPOLATION_WEIGHTS: dict[str, Callable[[Config, Tensor], Tensor]] = {
    "default": lambda _, frequencies: torch.ones_like(frequencies),
    "linear": lambda _, frequencies: torch.zeros_like(frequencies),
    "llama3": _llama3_weights,
    "proportional": lambda _, frequencies: torch.zeros_like(frequencies),
    "yarn": _yarn_weights,
}

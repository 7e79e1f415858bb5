"""Rotary position embeddings (RoPE)."""

import numpy as np
import torch
from torch import Tensor

from octavo_common.errors import FatalError
from octavo_worker.models.base import Config


def rotary_table(config: Config, head_size: int, max_len: int) -> Tensor:
    """[positions, cosines and then sines], in float32."""
    rope = config["rope_parameters"]
    if rope["rope_type"] != "default":
        raise FatalError(f"the RoPE kind {rope['rope_type']} is not supported")
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    # Models are trained on angles rounded to float32. Their cosines are taken in float64, so that
    # the table is the same whatever its length and the thread count.
    angles = torch.outer(torch.arange(max_len).float(), frequencies).double().numpy()
    return torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)])).float()

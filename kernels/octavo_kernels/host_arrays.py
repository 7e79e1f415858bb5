"""Converts between CPU tensors and the numpy arrays that share their memory.

`Tensor.numpy` goes through torch's dispatcher, which is slow when a step has just evicted it from
the processor's caches. So a tensor that is made from an array remembers it.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def tensor_of(array: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(array)
    tensor.__dict__["array"] = array
    return tensor


def array_of(tensor: Tensor) -> NDArray[Any]:
    """numpy has no bfloat16, so such a tensor gives its bits, as uint16."""
    array: NDArray[Any] | None = tensor.__dict__.get("array")
    if array is not None:
        return array
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

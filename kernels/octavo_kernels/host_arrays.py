"""Converts between CPU tensors and the numpy arrays that share their memory.

`Tensor.numpy` goes through torch's dispatcher, which is slow when a step has just evicted it from
the processor's caches. So a tensor that is made from an array remembers the array.
"""

from array import array
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor

HostArray: TypeAlias = "NDArray[Any] | array[int]"  # one-dimensional


def tensor_of(values: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(values)
    tensor.__dict__["array"] = values
    return tensor


def array_of(tensor: Tensor) -> NDArray[Any]:
    """numpy has no bfloat16, so such a tensor gives its bits, as uint16."""
    values: NDArray[Any] | None = tensor.__dict__.get("array")
    if values is not None:
        return values
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

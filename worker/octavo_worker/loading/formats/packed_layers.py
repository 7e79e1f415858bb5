"""What the quantised layers in safetensors files have in common: packed integers, and groups."""

import numpy as np
import torch
from torch import Tensor

from octavo_common.errors import FatalError
from octavo_common.integers import cdiv
from octavo_common.quantization import BITS, Scheme
from octavo_worker.loading.formats.tensor_files import TensorFiles


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` integers in each row of int32 words, which start at the lowest bit."""
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        fields = [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(fields, dim=2).flatten(1)[:, :count]
    stream = np.unpackbits(data.numpy(), axis=1, count=count * bits, bitorder="little")
    return torch.from_numpy(
        np.packbits(stream.reshape(-1, count, bits), axis=2, bitorder="little")[..., 0]
    )


def num_words(count: int, bits: int) -> int:
    return cdiv(count * bits, 32)


def bits_of(files: TensorFiles, name: str, dimension: int, count: int) -> int:
    """The width in bits of the `count` integers packed along a dimension. It may vary by layer."""
    shape = files.check(name, None, ["I32"]).shape
    for bits in BITS:
        if len(shape) == 2 and shape[dimension] == num_words(count, bits):
            return bits
    raise FatalError(f"{name} has the shape {list(shape)}, which does not fit {count} inputs")


def block_of(
    name: str, scales: Tensor, scheme: Scheme, outputs: int, inputs: int
) -> tuple[int, int]:
    """The outputs and inputs that share each of a layer's scales."""
    for rows, columns in ((outputs, inputs), (1, inputs), *scheme.blocks):
        if scales.shape == (cdiv(outputs, rows), cdiv(inputs, columns)):
            return rows, columns
    raise FatalError(f"{name} does not fit a {outputs} x {inputs} matrix with the config's groups")


def listed_groups(files: TensorFiles, name: str, inputs: int, num_groups: int) -> Tensor | None:
    """Each input's quantisation group, if the tensor `name` lists them, as with act-order."""
    if name not in files.infos:
        return None
    groups = files.read(name, (inputs,), ["I32", "I64"]).long()
    if (groups == -1).all():  # compressed-tensors may save it unset
        return None
    is_in_range = 0 <= groups.min() <= groups.max() < num_groups
    if not is_in_range or groups.bincount().max() * num_groups > 2 * inputs:
        raise FatalError(f"{name} is damaged: it does not list {num_groups} groups of one size")
    return groups


def unless_symmetric(zeros: Tensor, bits: int) -> Tensor | None:
    """The zero points, or None if all are the middle code and so need not be stored."""
    return None if (zeros == 2 ** (bits - 1)).all() else zeros

"""compressed-tensors layers, and FP8 ones: a byte for each weight, or integers packed by inputs."""

import torch
from torch import Tensor

from octavo_common.quantization import Scheme
from octavo_kernels.quantized import QuantizedRows, WeightType
from octavo_worker.loading.formats import packed_layers
from octavo_worker.loading.formats.packed_layers import num_words, unpack
from octavo_worker.loading.formats.stored_weight import StoredWeight, consecutive_groups
from octavo_worker.loading.formats.tensor_files import FLOATS, TensorFiles


def read(
    files: TensorFiles, scheme: Scheme, module: str, outputs: int, inputs: int
) -> StoredWeight | None:
    """A scale may be for the matrix, a row, a group of a row's inputs, or a block of rows."""
    if is_packed := (name := f"{module}.weight_packed") in files.infos:
        kind = WeightType(
            packed_layers.bits_of(files, name, 1, inputs), quantizes_inputs=scheme.quantizes_inputs
        )
        shape = outputs, num_words(inputs, kind.bits)
    elif (info := files.infos.get(name := f"{module}.weight")) and info.type not in FLOATS:
        kind = WeightType(8, info.type == "F8_E4M3", scheme.quantizes_inputs)
        shape = outputs, inputs
    else:
        return None
    types = ["I32"] if is_packed else ["I8", "F8_E4M3"]
    files.check(name, shape, types)

    scale_name = f"{module}.weight_scale"
    if f"{scale_name}_inv" in files.infos:  # despite its name, this scale also multiplies
        scale_name += "_inv"
    scales = files.read(scale_name, None, FLOATS)
    scales = scales[:, None] if scales.ndim == 1 else scales
    block_rows, group_size = packed_layers.block_of(scale_name, scales, scheme, outputs, inputs)
    zeros = (
        None if kind.is_float8 else _zeros(files, f"{module}.weight_zero_point", scales, kind.bits)
    )
    groups = packed_layers.listed_groups(files, f"{module}.weight_g_idx", inputs, scales.shape[1])

    def read_rows(rows: slice) -> QuantizedRows:
        codes = files.read(name, shape, types, rows)
        if is_packed:
            codes = unpack(codes, kind.bits, inputs)
        elif not kind.is_float8:
            codes = codes.view(torch.uint8) ^ 0x80
        blocks = torch.arange(rows.start, rows.stop) // block_rows
        return QuantizedRows(codes, scales[blocks], None if zeros is None else zeros[blocks])

    groups = consecutive_groups(inputs, group_size) if groups is None else groups
    return StoredWeight(kind, outputs, groups, read_rows)


def _zeros(files: TensorFiles, name: str, scales: Tensor, bits: int) -> Tensor | None:
    """Zero points are stored as signed bytes, or packed along the outputs."""
    if name not in files.infos:
        return None
    count, num_groups = scales.shape
    if files.infos[name].type == "I32":
        words = files.read(name, (num_words(count, bits), num_groups), ["I32"])
        zeros = unpack(words.T, bits, count).T
    else:
        signed = files.read(name, None if scales.numel() == 1 else (count, num_groups), ["I8"])
        zeros = signed.view(torch.uint8).view(len(signed), -1) + 2 ** (bits - 1)
    return packed_layers.unless_symmetric(zeros, bits)

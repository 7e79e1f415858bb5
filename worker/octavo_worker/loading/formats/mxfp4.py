"""MXFP4, as gpt-oss stores its experts: E2M1 codes, and a power of two for every 32 of them."""

import torch
from torch import Tensor

from octavo_common.quantization import Scheme
from octavo_kernels.quantized import QuantizedRows, WeightType
from octavo_worker.loading.formats.stored_weight import StoredWeight, consecutive_groups
from octavo_worker.loading.formats.tensor_files import TensorFiles

TYPE = WeightType(4, is_float4=True)
_GROUP = 32


def read(
    files: TensorFiles, scheme: Scheme, module: str, outputs: int, inputs: int
) -> StoredWeight | None:
    if (name := f"{module}.weight_blocks") not in files.infos:
        return None
    files.check(name, (outputs, inputs // _GROUP, _GROUP // 2), ["U8"])
    exponents = files.read(f"{module}.weight_scales", (outputs, inputs // _GROUP), ["U8"])

    def read_rows(rows: slice) -> QuantizedRows:
        pairs = files.read(name, None, ["U8"], rows)
        codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
        return QuantizedRows(codes, scales_of(exponents[rows]))

    return StoredWeight(TYPE, outputs, consecutive_groups(inputs, _GROUP), read_rows)


def scales_of(exponents: Tensor) -> Tensor:
    """An E8M0 exponent is a bfloat16's."""
    return (exponents.to(torch.int16) << 7).view(torch.bfloat16)

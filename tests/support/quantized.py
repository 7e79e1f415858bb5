"""Random quantised weights of every kind that a file can hold."""

import torch

from octavo_common.integers import cdiv
from octavo_kernels.quantized import QuantizedRows, WeightType, columns_of_inputs
from octavo_worker.loading.formats.stored_weight import StoredWeight, consecutive_groups

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
FLOAT8 = WeightType(8, is_float8=True)
# Type, group size, the scales' type, and the other fields.
KINDS = {
    "q8_0": (WeightType(8), 32, F16, ""),
    "q4_0": (WeightType(4), 32, F16, ""),
    "q5_1": (WeightType(5), 32, F16, "mins"),
    "q2_k": (WeightType(2), 256, F16, "mins sub_scales sub_mins"),
    "q3_k": (WeightType(3), 256, F16, "sub_scales"),
    "q4_k": (WeightType(4), 256, F16, "mins sub_scales sub_mins"),
    "q6_k": (WeightType(6), 256, F16, "sub_scales"),
    "awq": (WeightType(4), 128, F16, "zeros"),
    "act-order": (WeightType(4), 48, BF16, "zeros scattered"),
    "int8 rows": (WeightType(8), 10_000, F32, "zeros"),
    "fp8 rows": (FLOAT8, 10_000, F32, ""),
    "fp8 blocks": (FLOAT8, 128, BF16, ""),
    "mxfp4": (WeightType(4, is_float4=True), 32, BF16, ""),
}


def stored(kind, outputs, inputs, seed=0):
    """`kind` is a name in KINDS, or such an entry. Outputs have a size of about 1."""
    weight_type, size, dtype, fields = KINDS.get(kind, kind)
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, columns, dtype=torch.uint8):
        return torch.randint(low, high, (outputs, columns), generator=generator).to(dtype)

    def floats(factor):
        return (torch.randn(outputs, num_groups, generator=generator) * factor).to(dtype)

    num_groups, top = cdiv(inputs, size), 2**weight_type.bits
    codes = integers(0, top, inputs)
    if weight_type.is_float8:
        codes[codes & 0x7F == 0x7F] = 0  # not NaN
    num_subs = inputs // (16 if weight_type.bits in (2, 3, 6) else 32)
    factor = inputs**-0.5 / (32 if "sub_scales" in fields else 1)
    optional = {
        "zeros": integers(0, top, num_groups),
        "mins": floats(factor),
        "sub_scales": integers(-64, 64, num_subs, torch.int8),
        "sub_mins": integers(0, 64, num_subs, torch.int8),
    }
    scales = floats(2 * factor / top)
    if weight_type.is_float4:
        scales = scales.abs().log2().round().exp2()
    rows = QuantizedRows(
        codes, scales, **{k: v for k, v in optional.items() if k in fields.split()}
    )
    groups = consecutive_groups(inputs, size)
    if "scattered" in fields:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    return StoredWeight(weight_type, outputs, groups, lambda part: rows.map(lambda f: f[part]))


def whole(weight):
    return weight.part(range(weight.outputs), range(len(weight.groups)))


def random_weight(kind, outputs, inputs, seed=0):
    return whole(stored(kind, outputs, inputs, seed))


def as_a_gpu_unpacks(weight, dtype):
    """The float32 matrix, if scales, offsets from the middle code, and weights are each rounded.

    8-bit codes with only a scale for each row stay exact, since that multiplies the sums.
    So do 4-bit floats, whose scales are powers of two.
    """
    rows, kind = weight.read(slice(0, len(weight))), weight.type
    if kind.is_float4 or (kind.bits == 8 and rows.scales.shape[1] == 1 and rows.zeros is None):
        return weight.dequantize()

    def spread(field, default=1):
        if field is None:
            return default
        return field.double().repeat_interleave(rows.codes.shape[1] // field.shape[1], dim=1)

    def rounded(values):
        return values.to(dtype).double()

    scales, middle = spread(rows.scales) * spread(rows.sub_scales), 2 ** (kind.bits - 1)
    if kind.is_float8:  # whose scales are stored multiplied by 256
        stored = rows.codes.view(torch.float8_e4m3fn).double() * rounded(256 * scales) / 256
    else:
        stored = (rows.codes.double() - spread(rows.zeros, middle)) * rounded(scales)
    if rows.mins is not None:
        stored += rounded(spread(rows.mins) * spread(rows.sub_mins) + middle * scales)
    stored = rounded(stored).float()
    return stored if weight.order is None else stored[:, columns_of_inputs(weight.order)]


def rounded_inputs(weight, x, size, limit, dtype=None, round_scale=lambda scale: scale):
    """`x` as it is once each `size` of the weight's stored inputs have been quantised together."""
    order = torch.arange(x.shape[1]) if weight.order is None else weight.order.long()
    padded = torch.where(order >= 0, x[:, order], 0).float()
    pieces = []
    for piece in padded.split(size, dim=1):
        greatest = piece.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
        scale = greatest / limit
        codes = (piece / scale).to(dtype).float() if dtype else (piece / scale).round()
        pieces.append(codes * round_scale(scale))
    result = torch.empty(x.shape)
    result[:, order[order >= 0]] = torch.cat(pieces, dim=1)[:, order >= 0]
    return result

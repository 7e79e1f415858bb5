"""AWQ and GPTQ layers. Both store `qweight`, `qzeros` and `scales`, with outputs as columns."""

from collections.abc import Callable

from torch import Tensor

from octavo_common.errors import FatalError
from octavo_common.quantization import Scheme
from octavo_kernels.quantized import QuantizedRows, WeightType
from octavo_worker.loading.formats import packed_layers
from octavo_worker.loading.formats.packed_layers import num_words, unpack
from octavo_worker.loading.formats.stored_weight import StoredWeight, consecutive_groups
from octavo_worker.loading.formats.tensor_files import FLOATS, TensorFiles

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word, for eight consecutive outputs


def read_awq(
    files: TensorFiles, scheme: Scheme, module: str, outputs: int, inputs: int
) -> StoredWeight | None:
    """AWQ packs eight outputs into a word."""
    if f"{module}.qweight" not in files.infos:
        return None
    words = files.read(f"{module}.qweight", (inputs, num_words(outputs, 4)), ["I32"])

    def codes(rows: slice) -> Tensor:
        own = words[:, rows.start // 8 : num_words(rows.stop, 4)]
        return _unpack_awq(own).T[rows.start % 8 :][: rows.stop - rows.start]

    return _layer(files, scheme, module, (outputs, inputs), 4, codes, _unpack_awq)


def _unpack_awq(words: Tensor) -> Tensor:
    return (
        unpack(words, 4, 8 * words.shape[1]).view(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(1)
    )


def read_gptq(
    files: TensorFiles, scheme: Scheme, module: str, outputs: int, inputs: int
) -> StoredWeight | None:
    """GPTQ packs `qweight` along the inputs, and `qzeros` along the outputs."""
    if (name := f"{module}.qweight") not in files.infos:
        return None
    bits = packed_layers.bits_of(files, name, 0, inputs)
    words = files.read(name, (num_words(inputs, bits), outputs), ["I32"])

    def zeros(packed: Tensor) -> Tensor:
        if not scheme.zeros_are_less_one:
            return unpack(packed, bits, outputs)
        if 32 % bits:
            return (unpack(packed, bits, outputs) + 1) % (1 << bits)
        # The writer subtracted 1 from a whole word's fields at once, so a 0 borrowed from the next
        # field.
        return unpack(packed + 0xFFFFFFFF // (2**bits - 1), bits, outputs)

    return _layer(
        files,
        scheme,
        module,
        (outputs, inputs),
        bits,
        lambda rows: unpack(words[:, rows].T, bits, inputs),
        zeros,
    )


def _layer(
    files: TensorFiles,
    scheme: Scheme,
    module: str,
    shape: tuple[int, int],
    bits: int,
    codes: Callable[[slice], Tensor],
    unpack_zeros: Callable[[Tensor], Tensor],
) -> StoredWeight:
    outputs, inputs = shape
    name = f"{module}.scales"
    if len(stored := files.check(name, None, FLOATS).shape) != 2:
        raise FatalError(f"{name} is not a matrix")
    num_groups = stored[0]
    scales = files.read(name, (num_groups, outputs), FLOATS).T
    packed = files.read(f"{module}.qzeros", (num_groups, num_words(outputs, bits)), ["I32"])
    zeros = packed_layers.unless_symmetric(unpack_zeros(packed).T, bits)
    groups = packed_layers.listed_groups(files, f"{module}.g_idx", inputs, num_groups)
    if groups is None:
        groups = consecutive_groups(inputs, packed_layers.block_of(name, scales, scheme, *shape)[1])

    def read(rows: slice) -> QuantizedRows:
        return QuantizedRows(codes(rows), scales[rows], None if zeros is None else zeros[rows])

    return StoredWeight(WeightType(bits), outputs, groups, read)

"""GGUF files. Their tensors get transformers' names and layouts, so models know no GGUF."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from octavo_common import families, gguf_header, gguf_names
from octavo_common.errors import FatalError
from octavo_common.families.family import Config, LinearShape
from octavo_common.tensor_info import TensorInfo
from octavo_kernels.quantized import QuantizedRows
from octavo_worker.loading.formats import ggml_types, gguf_orders
from octavo_worker.loading.formats.stored_weight import StoredWeight, consecutive_groups
from octavo_worker.loading.formats.tensor_files import ALL, FLOATS, TensorFiles

# Of the modules whose weights the converter stores without a dimension of size 1.
_NUM_DIMENSIONS = {"conv1d": 3, "shared_expert_gate": 2}


class GgufFiles(TensorFiles):
    """A model's GGUF file, or its parts."""

    def __init__(self, files: Sequence[Path], config: Config) -> None:
        header, family = gguf_header.read(files), families.of(config)
        linears = family.linears()
        super().__init__(
            {
                name: info
                for old, names in gguf_names.rename(header, family.num_layers).items()
                for name, info in _parts(header.tensors[old], names, linears)
            }
        )
        self._config = config
        self._architecture = gguf_names.ARCHITECTURES[gguf_names.architecture_of(header)]
        self._transposed = {f"{name}.weight" for name in linears if linears[name].transposed}

    def _matrix_dtypes(self, device: torch.device) -> Iterable[torch.dtype]:
        """Quantised matrices count as float16, the type of their scales.

        On a GPU they count as bfloat16: activations take this type too, and may overflow float16.
        """
        yield from super()._matrix_dtypes(device)
        dtype = torch.float16 if device.type == "cpu" else torch.bfloat16
        yield from (dtype for info in self.infos.values() if info.type not in FLOATS)

    def unquantized(self, name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        if name in self._transposed:  # in transformers, but not in GGUF
            return super().unquantized(name, shape[::-1], ALL).T[rows]
        values = super().unquantized(name, shape, rows)
        if (columns := gguf_orders.of_columns(name, self._config)) is not None:
            return values[:, columns]
        if name.endswith(".A_log"):  # the file has minus its exponential
            return values.double().neg().log()
        is_shifted = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
        return values.float() - 1 if is_shifted and self._architecture.adds_one_to_norms else values

    def quantized(self, module: str, outputs: int, inputs: int) -> StoredWeight | None:
        info = self.infos.get(name := f"{module}.weight")
        if not info or info.type in FLOATS:
            return None
        self.check(name, (outputs, inputs), ggml_types.TYPES)
        kind = ggml_types.TYPES[info.type]
        block_weights, _ = GGML_QUANT_SIZES[GGMLQuantizationType[info.type]]

        def read(rows: slice) -> QuantizedRows:
            return kind.rows(self.read(name, None, ggml_types.TYPES, rows))

        stored = StoredWeight(kind.type, outputs, consecutive_groups(inputs, block_weights), read)
        columns = gguf_orders.of_columns(name, self._config)
        return stored if columns is None else stored.reordered(columns)

    def read(
        self, name: str, shape: tuple[int, ...] | None, types: Collection[str], rows: slice = ALL
    ) -> Tensor:
        """Gives the rows in transformers' order."""
        count = self.check(name, shape, types).shape[0]
        order = gguf_orders.of_rows(name, count, self._config, self._architecture)
        if order is None:
            return super().read(name, shape, types, rows)
        first, last = map(int, order[rows].aminmax())
        return super().read(name, shape, types, slice(first, last + 1))[order[rows] - first]


def _parts(
    info: TensorInfo, names: list[str], linears: Mapping[str, LinearShape]
) -> Iterator[tuple[str, TensorInfo]]:
    """A tensor as transformers has it: stacked experts and fused modules are split."""
    name = names[0]
    if "{}" in name and len(info.shape) > 1:
        yield from ((name.format(index), own) for index, own in enumerate(info.unstacked()))
    elif len(names) > 1:
        shapes = {each: linears.get(each.rpartition(".")[0]) for each in names}
        counts = {each: shape.outputs for each, shape in shapes.items() if shape}
        if (total := sum(counts.values())) != info.shape[0]:
            raise FatalError(
                f"{info.name} has {info.shape[0]} rows, and the config implies {total}"
            )
        first = 0
        for each, count in counts.items():
            yield each, info.rows(first, count)
            first += count
    elif len(info.shape) == _NUM_DIMENSIONS.get(name.split(".")[-2], 0) - 1:
        yield name, info._replace(shape=(*info.shape[:-1], 1, info.shape[-1]))
    else:
        yield name, info

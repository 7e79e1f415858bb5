"""GGUF files. Their tensors get transformers' names and layouts, so models know no GGUF."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from octavo_common import families, gguf_header, gguf_names
from octavo_common.errors import check_one_of
from octavo_common.integers import cdiv
from octavo_kernels.quantized import WeightType
from octavo_worker.loading.formats import ggml_types
from octavo_worker.loading.formats.stored_weight import StoredWeight, consecutive_groups
from octavo_worker.loading.formats.tensor_files import ALL, FLOATS, TensorFiles


class GgufFiles(TensorFiles):
    """A model's GGUF file, or its parts."""

    def __init__(self, files: Sequence[Path], config: Mapping[str, Any]) -> None:
        metadata, tensors = gguf_header.read(files)
        architecture = str(metadata.get("general.architecture"))
        check_one_of("GGUF architecture", architecture, gguf_names.ARCHITECTURES)
        names = gguf_names.rename(architecture, tensors)
        super().__init__({new: tensors[old] for old, new in names.items()})
        self._config = config
        self._interleaves_rope = gguf_names.ARCHITECTURES[architecture].interleaves_rope
        linears = families.of(config).linears()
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
        return super().unquantized(name, shape, rows)

    def quantized(self, module: str, outputs: int, inputs: int) -> StoredWeight | None:
        info = self.infos.get(name := f"{module}.weight")
        if not info or info.type in FLOATS:
            return None
        self.check(name, (outputs, inputs), ggml_types.TYPES)
        kind = ggml_types.TYPES[info.type]
        block_weights, _ = GGML_QUANT_SIZES[GGMLQuantizationType[info.type]]
        return StoredWeight(
            WeightType(kind.bits),
            outputs,
            consecutive_groups(inputs, block_weights),
            lambda rows: kind.rows(self.read(name, None, ggml_types.TYPES, rows)),
        )

    def read(
        self, name: str, shape: tuple[int, ...] | None, types: Collection[str], rows: slice = ALL
    ) -> Tensor:
        """Splits interleaved RoPE pairs of queries and keys into halves, as in transformers."""
        if not (self._interleaves_rope and (".q_proj." in name or ".k_proj." in name)):
            return super().read(name, shape, types, rows)
        size = self._config["head_dim"]
        own = range(self.check(name, shape, types).shape[0])[rows]
        heads = super().read(
            name, shape, types, slice(own.start // size * size, cdiv(own.stop, size) * size)
        )
        parted = torch.unflatten(heads, 0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)
        return parted[own.start % size :][: len(own)]

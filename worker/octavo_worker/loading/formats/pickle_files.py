"""pytorch_model.bin and its shards, which older models have in place of safetensors files."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from octavo_common.errors import FatalError, first_line
from octavo_common.quantization import Scheme
from octavo_common.tensor_info import TensorInfo
from octavo_worker.loading.formats.folder_files import FolderFiles
from octavo_worker.loading.formats.tensor_files import DTYPES

_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.float8_e4m3fn: "F8_E4M3"}


class PickleFiles(FolderFiles):
    """A pickle can only be read whole, so this keeps the two files that it last needed."""

    def __init__(
        self, files: Sequence[Path], index: Mapping[str, Path], scheme: Scheme | None
    ) -> None:
        self._load = lru_cache(2)(_load)
        super().__init__(files, index, scheme)

    def close(self) -> None:
        super().close()
        self._load.cache_clear()

    def _header(self, file: Path) -> Iterator[TensorInfo]:
        for name, tensor in self._load(file).items():
            kind = _TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
            yield TensorInfo(name, file, kind, tuple(tensor.shape), 0, tensor.nbytes)

    def _read_bytes(self, info: TensorInfo, start: int, size: int) -> Tensor:
        tensor = self._load(info.file).get(info.name)
        if tensor is None or tensor.nbytes < start + size:
            raise FatalError(f"{info.file} has changed")
        return tensor.detach().contiguous().view(-1).view(torch.uint8)[start:][:size].clone()


def _load(file: Path) -> dict[str, Tensor]:
    """With `weights_only`, the pickle can make nothing but tensors, and so runs no code."""
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise FatalError(f"{file} is damaged, or holds more than tensors") from error
    except Exception as error:  # torch raises many kinds
        raise FatalError(f"{file} is missing or damaged: {first_line(error)}") from error
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise FatalError(f"{file} is not a model's state dict")
    return tensors

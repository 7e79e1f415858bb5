"""A model's weight files, in any format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from octavo_common import gguf_header, hub, quantization, weights
from octavo_common.errors import FatalError
from octavo_worker.loading.formats.gguf_files import GgufFiles
from octavo_worker.loading.formats.safetensors_files import SafetensorsFiles
from octavo_worker.loading.formats.tensor_files import ALL, TensorFiles


class Checkpoint:
    """A model's weight files, downloaded if necessary. Tensors are read on demand.

    The tensors and the digest are of one version of the files, unless `has_changed` afterwards.
    """

    def __init__(self, source: str, revision: str | None, config: Mapping[str, Any]) -> None:
        self._folder: Path | None = None  # of safetensors files, which an index may list
        if gguf_header.is_gguf(source):
            self._files, _ = hub.fetch_gguf(source, revision)
        else:
            self._folder = hub.fetch(source, revision, [weights.SINGLE, weights.INDEX])
            if not (names := weights.file_names(self._folder)):
                raise FatalError(
                    f"{source} has no {weights.SINGLE} or {weights.INDEX}: "
                    "Octavo reads safetensors and GGUF"
                )
            if names != [weights.SINGLE]:
                hub.fetch(source, revision, names)
            self._files = [self._folder / name for name in names]
        self.stamp = weights.stamp(self._files)
        self._tensors: TensorFiles = (
            SafetensorsFiles(self._files, quantization.scheme_of(config))
            if self._folder
            else GgufFiles(self._files, config)
        )
        self.dtype = self._tensors.dtype
        self.quantized = self._tensors.quantized
        self.close = self._tensors.close

    def __contains__(self, name: str) -> bool:
        return name in self._tensors.infos

    def tensor(self, name: str, *shape: int, part: tuple[slice, ...] = (ALL,)) -> Tensor:
        """Reads the slice `part` of a plain tensor, after checking that the tensor has `shape`."""
        rows = self._tensors.plain(name, shape, part[0])
        own = rows[ALL, *part[1:]]
        return rows if own.shape == rows.shape else own.clone()  # a view would keep all the rows

    def has_changed(self) -> bool:
        """Whether any file has been written or replaced since the checkpoint was opened."""
        return weights.stamp(self._files) != self.stamp

    def has_successor(self) -> bool:
        """Whether there are now other weights in its place, which could be loaded."""
        files = self._files
        try:
            if self._folder:
                files = [self._folder / name for name in weights.file_names(self._folder)]
        except FatalError:
            return False
        return bool(files) and weights.stamp(files) != self.stamp and weights.are_whole(files)

    def digest(self) -> str:
        try:
            return weights.digest(map(weights.sha256, self._files))
        except OSError as error:
            raise FatalError(f"cannot read {error.filename}: {error.strerror}") from error

"""A model's weight files, in any format."""

import re
from pathlib import Path

from torch import Tensor

from octavo_common import families, gguf_header, hub, quantization, weights
from octavo_common.errors import FatalError
from octavo_common.families.family import Config
from octavo_common.hashed_files import HashedFiles
from octavo_worker.loading.formats.folder_files import FolderFiles
from octavo_worker.loading.formats.gguf_files import GgufFiles
from octavo_worker.loading.formats.pickle_files import PickleFiles
from octavo_worker.loading.formats.tensor_files import ALL, FLOATS, TensorFiles

# Tensors that no model needs. Older models saved their masks and RoPE's frequencies. Quantised ones
# have fixed scales for inputs and the KV cache, whereas Octavo computes scales for each token.
_NEEDLESS = re.compile(
    r".*\.(rotary_emb\.\w+|attn\.(masked_)?bias|weight_shape"
    r"|(input|output|(weight_)?activation|q|k|v|kv|prob)_(scale|zero_point))"
)
_COMPARED_ROWS = 4096


class Checkpoint:
    """A model's weight files, downloaded if necessary. Tensors are read on demand.

    The tensors and the digest are of one version of the files, unless `has_changed` afterwards.
    """

    def __init__(self, source: str, revision: str | None, config: Config) -> None:
        self.config = config
        self._folder: Path | None = None  # None for a GGUF model
        self._tensors: TensorFiles
        if gguf_header.is_gguf(source):
            self._files, _ = hub.fetch_gguf(source, revision)
            self.stamp = weights.stamp(self._files)
            self._tensors = GgufFiles(self._files, config)
        else:
            self._folder = folder = _fetch_weights(source, revision, config)
            index = {name: folder / f for name, f in weights.weight_map(folder, config).items()}
            self._files = [folder / name for name in weights.file_names(folder, config)]
            self.stamp = weights.stamp(self._files)
            kind = PickleFiles if weights.is_pickle(self._files[0]) else FolderFiles
            self._tensors = kind(self._files, index, quantization.scheme_of(config))
        self.dtype = self._tensors.dtype
        self.quantized = self._tensors.quantized
        self.close = self._tensors.close

    def has_weight(self, module: str) -> bool:
        """Whether the module's weight is there, unquantised or quantised."""
        kinds = ("weight", "qweight", "weight_packed", "weight_blocks")
        return any(f"{module}.{kind}" in self._tensors.infos for kind in kinds)

    def is_copy(self, module: str, original: str, rows: int, width: int) -> bool:
        """Whether two modules have unquantised weights of the same values."""
        if any(self.quantized(each, rows, width) for each in (module, original)):
            return False
        for start in range(0, rows, _COMPARED_ROWS):
            part = (slice(start, start + _COMPARED_ROWS),)
            both = [self.tensor(f"{m}.weight", rows, width, part=part) for m in (module, original)]
            if not both[0].float().equal(both[1].float()):
                return False
        return True

    def tensor(self, name: str, *shape: int, part: tuple[slice, ...] = (ALL,)) -> Tensor:
        """Reads the slice `part` of an unquantised tensor, which must have `shape`."""
        rows = self._tensors.unquantized(name, shape, part[0])
        own = rows[ALL, *part[1:]]
        return rows if own.shape == rows.shape else own.clone()  # a view would keep all the rows

    def progress(self) -> tuple[int, int]:
        """The bytes of the tensors that the model has asked for, and of all the tensors."""
        files = self._tensors
        sizes = {name: info.size for name, info in files.infos.items()}
        return sum(size for name, size in sizes.items() if name in files.used), sum(sizes.values())

    def check_all_used(self) -> None:
        """Refuses a tensor that the model has not asked for, unless it can change no result."""
        files, family = self._tensors, families.of(self.config)
        unused = [
            info.name
            for name, info in files.infos.items()
            if not (name in files.used or _NEEDLESS.fullmatch(name) or family.is_unused(name))
            and not self._is_zero_offset(name)
        ]
        if unused:
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise FatalError(
                f"the checkpoint has the tensor {unused[0]}{others}, which the "
                f"{self.config['model_type']} that its config describes does not have"
            )

    def _is_zero_offset(self, name: str) -> bool:
        """Quantisers write biases and zero points of 0, for layers that have none."""
        is_offset = name.endswith((".bias", ".weight_zero_point"))
        types = [*FLOATS, "I8", "F8_E4M3"]
        if not is_offset or self._tensors.infos[name].type not in types:
            return False
        return not self._tensors.read(name, None, types).any()

    def has_changed(self) -> bool:
        """Whether any file has been written or replaced since the checkpoint was opened."""
        return weights.stamp(self._files) != self.stamp

    def has_successor(self) -> bool:
        """Whether different, complete weight files have replaced the checkpoint's."""
        files = self._files
        try:
            if self._folder:
                names = weights.file_names(self._folder, self.config)
                files = [self._folder / name for name in names]
        except FatalError:
            return False
        return bool(files) and weights.stamp(files) != self.stamp and weights.are_whole(files)

    def hash_as_read(self, room: int) -> None:
        """Has the files hashed while tensors are read. Up to `room` bytes may wait in memory."""
        is_pickle = isinstance(self._tensors, PickleFiles)  # torch reads a pickle by itself
        self._tensors.hashed = HashedFiles(self._files, 0 if is_pickle else room)

    def digest(self) -> str:
        try:
            return (self._tensors.hashed or HashedFiles(self._files)).digest()
        except OSError as error:
            raise FatalError(f"cannot read {error.filename}: {error.strerror}") from error


def _fetch_weights(source: str, revision: str | None, config: Config) -> Path:
    """Returns the model's folder. If the Hub has weights in several formats, downloads one."""
    listings = weights.listings(config)
    for listing in listings:
        folder = hub.fetch(source, revision, [listing])
        if (folder / listing).exists() and (names := weights.file_names(folder, config)):
            return folder if names == [listing] else hub.fetch(source, revision, names)
    with hub.explaining_missing_files(source, folder):
        raise FatalError(f"{source} has no {' or '.join(listings[:3])}")

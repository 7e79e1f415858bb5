"""The weight files of a model's folder. config.json says how any quantised weights are stored."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from octavo_common import tensor_names, weights
from octavo_common.errors import FatalError
from octavo_common.quantization import Scheme
from octavo_common.tensor_info import TensorInfo
from octavo_worker.loading.formats import awq_gptq, compressed_tensors, mxfp4
from octavo_worker.loading.formats.stored_weight import StoredWeight
from octavo_worker.loading.formats.tensor_files import TensorFiles, reading

READERS = {
    "awq": awq_gptq.read_awq,
    "compressed-tensors": compressed_tensors.read,
    "fp8": compressed_tensors.read,  # "fp8" differs only in the name of its scales
    "gptq": awq_gptq.read_gptq,
    "mxfp4": mxfp4.read,
}
# A tensor of all of a layer's experts: its module, its projection, and what it is if not the
# weights.
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_\w+)?")


class FolderFiles(TensorFiles):
    """A model's single safetensors file, or its shards.

    `index` names each tensor's file. If another file has a copy of the tensor, that copy is
    ignored.
    """

    def __init__(
        self, files: Sequence[Path], index: Mapping[str, Path], scheme: Scheme | None
    ) -> None:
        stored: dict[str, TensorInfo] = {}
        for info in (info for file in files for info in self._header(file)):
            if info.name not in stored or index.get(info.name) == info.file:
                stored[info.name] = info
        infos: dict[str, TensorInfo] = {}
        for name, info in (named for each in stored.values() for named in _as_asked_for(each)):
            if infos.setdefault(name, info) is not info:
                raise FatalError(f"the checkpoint has both {infos[name].name} and {info.name}")
        super().__init__(infos)
        self._scheme = scheme

    def quantized(self, module: str, outputs: int, inputs: int) -> StoredWeight | None:
        if self._scheme:
            return READERS[self._scheme.method](self, self._scheme, module, outputs, inputs)
        for kind in ("qweight", "weight_packed", "weight_scale", "weight_blocks"):
            if (name := f"{module}.{kind}") in self.infos:
                raise FatalError(f"there is a {name}, but config.json has no quantization_config")
        return None

    def _header(self, file: Path) -> Iterable[TensorInfo]:
        with reading(file):
            return weights.safetensors_header(file)


def _as_asked_for(info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    """The tensor under its canonical name. Stacked experts are given as a tensor for each."""
    if tensor_names.is_unloaded(info.name):
        return
    name = tensor_names.canonical(info.name)
    if not ((match := _STACKED.fullmatch(name)) and info.shape and info.size):
        yield name, info
        return
    experts, projection, suffix = match.groups("")
    kind = "bias" if suffix == "_bias" else f"weight{suffix}"
    for index, own in enumerate(info.unstacked()):
        yield f"{experts}.{index}.{projection}.{kind}", own

"""safetensors files. config.json says how their quantised weights are stored, if they have any."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open

from octavo_common.errors import FatalError
from octavo_common.quantization import Scheme
from octavo_common.tensor_info import TensorInfo
from octavo_worker.loading.formats import awq_gptq, compressed_tensors
from octavo_worker.loading.formats.stored_weight import StoredWeight
from octavo_worker.loading.formats.tensor_files import TensorFiles, reading

READERS = {
    "awq": awq_gptq.read_awq,
    "compressed-tensors": compressed_tensors.read,
    "fp8": compressed_tensors.read,  # it differs only in the name of its scales
    "gptq": awq_gptq.read_gptq,
}


class SafetensorsFiles(TensorFiles):
    """A model's single safetensors file, or its shards."""

    def __init__(self, files: Sequence[Path], scheme: Scheme | None) -> None:
        super().__init__({name: info for file in files for name, info in _header(file).items()})
        self._scheme = scheme

    def quantized(self, module: str, outputs: int, inputs: int) -> StoredWeight | None:
        if self._scheme:
            return READERS[self._scheme.method](self, self._scheme, module, outputs, inputs)
        for name in (f"{module}.qweight", f"{module}.weight_packed", f"{module}.weight_scale"):
            if name in self.infos:
                raise FatalError(f"there is a {name}, but config.json has no quantization_config")
        return None


def _header(file: Path) -> dict[str, TensorInfo]:
    """The library checks the header, but would read a whole tensor to give a few of its rows."""
    with reading(file), file.open("rb") as stream:
        safe_open(file, "numpy", backend="pread")
        entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.tell()
    entries.pop("__metadata__", None)
    infos = {}
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        infos[name] = TensorInfo(
            file, entry["dtype"], tuple(entry["shape"]), data + start, end - start
        )
    return infos

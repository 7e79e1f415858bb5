"""Puts together the adapters that steps bring in pieces, and loads them into their slots."""

import structlog
import torch
from torch import Tensor

from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Adapter, AdapterPiece, LoraMatrix
from octavo_kernels.interface import Backend
from octavo_kernels.lora import LoraWeights
from octavo_worker.execution.shard import Shard
from octavo_worker.loading import resources
from octavo_worker.loading.formats.tensor_files import FLOATS

log = structlog.get_logger()


class AdapterReceiver:
    """The scheduler has checked each adapter against the model, so only memory can fail one."""

    def __init__(self, backend: Backend, shard: Shard) -> None:
        self._backend = backend
        self._shard = shard
        self._pieces: list[bytes] = []

    def receive(self, piece: AdapterPiece) -> bool:
        """Returns False if the piece is an adapter's last, and any rank could not load that."""
        adapters = self._backend.adapters
        if not self._pieces:
            adapters.unload(piece.slot)
        self._pieces.append(piece.data)
        if not piece.is_last:
            return True
        is_loaded = True
        try:
            with resources.out_of_memory(
                "an adapter", "lower --max-loras, --gpu-memory-utilization or --kv-cache-size"
            ):
                adapters.load(piece.slot, self._take_weights())
        except FatalError as error:
            log.error("an adapter could not be loaded", reason=str(error))
            is_loaded = False
        self._pieces.clear()
        if not (is_loaded := bool(self._shard.all_reduce_min(is_loaded, self._backend.device))):
            adapters.unload(piece.slot)
        return is_loaded

    def _take_weights(self) -> dict[str, LoraWeights]:
        modules = Adapter.FromString(b"".join(self._pieces)).modules
        self._pieces.clear()
        return {m.name: LoraWeights(_tensor(m.a), _tensor(m.b), m.scale) for m in modules}


def _tensor(matrix: LoraMatrix) -> Tensor:
    return torch.frombuffer(bytearray(matrix.data), dtype=FLOATS[matrix.type]).view(matrix.rows, -1)

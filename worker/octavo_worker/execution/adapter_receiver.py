"""Loads the adapters that steps bring, a piece at a time."""

import structlog
import torch
from torch import Tensor

from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Adapter, AdapterPiece, LoraMatrix
from octavo_kernels.interface.backend import Backend
from octavo_kernels.lora import LoraWeights
from octavo_worker.device import resources
from octavo_worker.device.shard import Shard
from octavo_worker.loading.formats.tensor_files import FLOATS

log = structlog.get_logger()


class AdapterReceiver:
    """The scheduler has checked each adapter against the model, so only memory can run out."""

    def __init__(self, backend: Backend, shard: Shard) -> None:
        self._backend = backend
        self._shard = shard
        self._is_first = True
        self._has_failed = False

    def receive(self, piece: AdapterPiece) -> bool:
        """Returns False if the piece completes an adapter that some rank could not load."""
        if self._is_first:
            self._backend.adapters.unload(piece.slot)
            self._has_failed = False
        self._is_first = piece.is_last
        self._has_failed = self._has_failed or not self._load(piece)
        if not piece.is_last or self._shard.all_reduce_min(
            not self._has_failed, self._backend.device
        ):
            return True
        self._backend.adapters.unload(piece.slot)
        return False

    def _load(self, piece: AdapterPiece) -> bool:
        fix = "lower --max-loras, --gpu-memory-utilization or --kv-cache-size"
        try:
            with resources.out_of_memory("an adapter", fix):
                modules = Adapter.FromString(piece.data).modules
                weights = {
                    m.name: LoraWeights(_tensor(m.a), _tensor(m.b), m.scale) for m in modules
                }
                self._backend.adapters.load(piece.slot, weights)
        except FatalError as error:
            log.error("an adapter could not be loaded", reason=str(error))
            return False
        return True


def _tensor(matrix: LoraMatrix) -> Tensor:
    return torch.frombuffer(bytearray(matrix.data), dtype=FLOATS[matrix.type]).view(matrix.rows, -1)

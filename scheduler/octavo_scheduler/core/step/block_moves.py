"""The blocks that a worker moves before a step's forward pass."""

from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.kv.block_pool import Moves
from octavo_scheduler.core.step.packing import pack_records


class BlockMoves:
    """Swaps and copies. The worker makes them in the order of the fields."""

    def __init__(self) -> None:
        self.swaps_out: Moves = []
        self.swaps_in: Moves = []
        self.copies: Moves = []

    def pack(self, message: pb.Step) -> None:
        if self.swaps_out or self.swaps_in or self.copies:
            message.swaps_out = pack_records(self.swaps_out)
            message.swaps_in = pack_records(self.swaps_in)
            message.copies = pack_records(self.copies)

"""The masks of a step's samples. A late mask follows the step in a message of its own."""

from array import array

from octavo_common import wire
from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.request.state import Sequence
from octavo_scheduler.core.step.packing import pack_ints, pack_records


class Masks:
    """Each sample's mask, if it has one, by the sample's index."""

    def __init__(self) -> None:
        self._known: dict[int, bytes] = {}
        self._late: list[int] = []
        self.owed: dict[Sequence, int] = {}  # the late samples that the worker has no news of

    def add(self, sample: int, mask: bytes) -> None:
        self._known[sample] = mask

    def add_late(self, sample: int, sequence: Sequence) -> None:
        self._late.append(sample)
        self.owed[sequence] = sample

    def pack(self, message: pb.Step) -> None:
        if self._known or self._late:
            message.masked_samples, message.masks = _pack(self._known)
            message.late_samples = pack_ints(self._late)

    def send_late(self, step_id: int, masks: dict[Sequence, bytes]) -> pb.LateMasks:
        """The message for some owed samples. An empty mask says that the sample will get none."""
        masked_samples, packed = _pack({self.owed.pop(each): mask for each, mask in masks.items()})
        return pb.LateMasks(step_id=step_id, masked_samples=masked_samples, masks=packed)

    def fits(self, result: pb.StepResult) -> bool:
        skipped = result.skipped_samples
        return not skipped or (len(skipped) % 4 == 0 and set(array("i", skipped)) <= {*self._late})

    def skipped(self, result: pb.StepResult) -> list[int]:
        """The samples that were chosen without their masks, and so do not count."""
        return [*self.owed.values(), *array("i", result.skipped_samples)] if self._late else []


def _pack(masks: dict[int, bytes]) -> tuple[bytes, bytes]:
    """The (sample, mask) pairs, and each distinct mask once."""
    distinct: dict[bytes, int] = {}
    pairs = [
        (sample, distinct.setdefault(mask, len(distinct)) if mask else wire.NO_MASK)
        for sample, mask in masks.items()
    ]
    return pack_records(pairs), b"".join(distinct)

"""The drafts that a step verifies, and the work that it gives a draft model."""

from array import array
from itertools import islice

from octavo_common import wire
from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.request.draft import Draft
from octavo_scheduler.core.request.state import Sequence
from octavo_scheduler.core.step.packing import pack_records
from octavo_scheduler.outputs import Logprobs


class Drafts:
    """Each drafted sequence's draft, in the order of their rows."""

    def __init__(self) -> None:
        self.by_sequence: dict[Sequence, Draft] = {}
        self.is_awaited = False  # whether the worker's next step waits for their verification
        self._model_chunks: list[tuple[wire.DraftChunk, array[int]]] = []

    def add_model_chunk(self, chunk: wire.DraftChunk, token_ids: "array[int]") -> None:
        self._model_chunks.append((chunk, token_ids))

    def pack(self, message: pb.Step) -> None:
        if self._model_chunks:
            message.draft_chunks = pack_records(chunk for chunk, _ in self._model_chunks)
            message.draft_input_ids = b"".join(ids for _, ids in self._model_chunks)

    def fits(self, result: pb.StepResult) -> bool:
        return len(result.draft_token_ids) == 4 * sum([c.depth for c, _ in self._model_chunks])

    def read(self, result: pb.StepResult, logprobs: dict[int, Logprobs]) -> list[int]:
        """Gives each draft its samples and any drafted tokens. Returns those samples' indexes."""
        indexes: list[int] = []
        sampled, drafted = array("i", result.token_ids), iter(array("i", result.draft_token_ids))
        for draft in self.by_sequence.values():
            if self._model_chunks:
                draft.tokens[:] = islice(drafted, len(draft.tokens))
            own = range(draft.first_sample, draft.first_sample + len(draft.tokens) + 1)
            draft.samples += [(sampled[index], logprobs.get(index, b"")) for index in own]
            indexes += own
        return indexes

"""What the rest of the core asks of a request's task."""

from abc import ABC, abstractmethod

from octavo_scheduler.core.batch.persistent_batch import PersistentBatch
from octavo_scheduler.core.request.state import RequestState, Sequence
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.outputs import CoreOutputs, TokenDetails


class Task(ABC):
    """Decides how one request's sequences are sampled, and what becomes of each sampled token.

    A task hears only of its sequences' events. With the default `horizon` and `watch`, every token
    is an event.
    """

    # Whether every mask depends on the token just before it. See `WorkerState.waits_for_masks`.
    needs_last_token = False

    def __init__(self, request: RequestState, outputs: CoreOutputs) -> None:
        self.request = request
        self._outputs = outputs
        self.watch = 0  # tokens before this position need no `receive`, unless they are stop tokens

    # Planning.

    def horizon(self, sequence: Sequence) -> int:
        """The position before which `can_sample` is true and `describe` adds nothing."""
        return 0

    @abstractmethod
    def can_sample(self, sequence: Sequence, allows_late_masks: bool) -> bool:
        """Whether the step being planned may sample the sequence's next token."""

    @property
    def is_awaited(self) -> bool:
        """Whether a token or a mask is on its way that the worker's next step should wait for."""
        return False

    def begin(self, sequence: Sequence, step: Step, batch: PersistentBatch) -> list[Sequence]:
        """Hears that a prefill ends in this step. Returns the sequences that sample its logits."""
        return [sequence]

    def forced_tokens(self, sequence: Sequence) -> tuple[int, ...]:
        """The sequence's next tokens that are known without sampling."""
        return ()

    def max_draft(self, sequence: Sequence) -> int:
        """How many drafted tokens may follow the sequence's next sample."""
        return 0

    @abstractmethod
    def describe(self, sequence: Sequence, step: Step, sample: int, token_row: int) -> None:
        """Adds logprobs or a mask to the sample of the sequence's newest pending token."""

    def late_mask(self, sequence: Sequence, position: int) -> bytes | None:
        """The mask for a late sample, once the mask is known."""
        raise NotImplementedError

    # Results.

    @abstractmethod
    def receive(
        self, sequence: Sequence, token: int, details: TokenDetails, batch: PersistentBatch
    ) -> None:
        """Takes the result for the sequence's oldest pending token, and reports any output."""

    @abstractmethod
    def fail(self, sequence: Sequence, batch: PersistentBatch) -> int | None:
        """Ends what depends on a failed sample. Returns the choice that ended, or None for all."""

    def awaits_mask(self, sequence: Sequence) -> bool:
        """Whether a grammar has yet to say what may follow the last confirmed token."""
        return False

    def keeps_mask(self, sequence: Sequence) -> bool:
        """Whether the real mask equals the one that the draft was sampled under."""
        return True

    def note_skip(self, sequence: Sequence) -> None:  # noqa: B027
        """Hears that the worker skipped a sample, because its mask came too late."""

    def note_interruption(self) -> None:  # noqa: B027
        """Hears that the request has left its worker, and has lost its pending tokens."""

    def end(self, sequence: Sequence, batch: PersistentBatch) -> None:
        """Ends one of a running request's sequences."""
        self.request.sequences.remove(sequence)
        batch.remove(sequence)

    def end_all(self, batch: PersistentBatch) -> None:
        while self.request.sequences:
            batch.remove(self.request.sequences.pop(0))

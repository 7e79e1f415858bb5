"""Generation under a grammar, under token rules, or under both."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from octavo_common.logprobs_mode import is_processed
from octavo_scheduler.core.batch.persistent_batch import PersistentBatch
from octavo_scheduler.core.request.state import RequestState, Sequence
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.core.tasks.grammar import GrammarCursor
from octavo_scheduler.core.tasks.rules import RuleMasks
from octavo_scheduler.core.tasks.sampling import Sampling
from octavo_scheduler.grammar.messages import Continuation
from octavo_scheduler.outputs import CoreOutputs, MaskWanted, TokenDetails

_LONGEST_PAUSE = 64  # tokens


@dataclass
class _Backoff:
    """Pauses some of a choice's late samples while they keep being skipped, which wastes rows."""

    pause: int = 0  # in tokens; it doubles with each skip in a row
    retry_at: int = -2  # the position of the next late sample

    def note(self, position: int) -> None:
        is_in_a_row = position <= self.retry_at + 1
        self.pause = min(2 * self.pause + 2, _LONGEST_PAUSE) if is_in_a_row else 0
        self.retry_at = position + self.pause


class _Skips:
    """Slows a choice down until its masks come in time.

    A mask has the least time if its sample follows a pending token, so such samples pause first.
    The choice then runs in every other step. If those masks are late too, it waits for each mask.
    """

    def __init__(self) -> None:
        self._after_pending, self._after_confirmed = _Backoff(), _Backoff()
        self._last_after_confirmed = -1  # the position of the last such late sample

    def allow_late_sample(self, sequence: Sequence) -> bool:
        backoff = self._after_pending if sequence.num_pending else self._after_confirmed
        return sequence.length >= backoff.retry_at

    def note_late_sample(self, sequence: Sequence, position: int) -> None:
        if position == len(sequence.tokens):
            self._last_after_confirmed = position

    def note_skip(self, position: int) -> None:
        is_after_confirmed = position == self._last_after_confirmed
        (self._after_confirmed if is_after_confirmed else self._after_pending).note(position)


class Constrained(Sampling):
    """Samples each token under a mask.

    The core runs no grammar. It reports each sampled token as `MaskWanted`, and gets the answer in
    `set_continuation`. A sample that is planned before its mask is known is a late sample.
    """

    def __init__(
        self, request: RequestState, outputs: CoreOutputs, starts: Mapping[int, Continuation]
    ) -> None:
        """`starts` has what each choice's grammar allows next. It is empty without a grammar."""
        super().__init__(request, outputs)
        rules = request.params.rules
        self._cursors = {choice: GrammarCursor(request, each) for choice, each in starts.items()}
        self._rules = RuleMasks(request, rules) if rules else None
        self._skips = defaultdict[int, _Skips](_Skips)  # by choice
        self.needs_last_token = bool(starts or (rules and rules.banned_after))
        if starts or (self._rules and self._rules.needs_every_token):
            self.watch = 0

    def set_continuation(self, choice: int, continuation: Continuation | None) -> None:
        """None says that the answer is overdue, so that no step waits for it."""
        if continuation:
            self._cursors[choice].set(continuation)
        else:
            self._cursors[choice].is_overdue = True

    def horizon(self, sequence: Sequence) -> int:
        if self._cursors or not self._rules:
            return 0
        return min(super().horizon(sequence), self._rules.first_masked(sequence))

    def can_sample(self, sequence: Sequence, allows_late_masks: bool) -> bool:
        if self._knows_mask(sequence, sequence.length):
            return True
        if not (allows_late_masks and self.needs_last_token and sequence.has_sampled):
            return False
        is_slow = bool(self._cursors) and self._cursors[sequence.choice].is_slow
        return not is_slow and self._skips[sequence.choice].allow_late_sample(sequence)

    @property
    def is_awaited(self) -> bool:
        return any(
            not self._cursors[each.choice].is_overdue
            if self.awaits_mask(each)
            else each.num_pending
            for each in self.request.sequences
        )

    def forced_tokens(self, sequence: Sequence) -> tuple[int, ...]:
        params = self.request.params
        is_sampled = params.logprobs and is_processed(params.logprobs_mode)  # a score is always raw
        if is_sampled or not self._cursors or not self._knows_mask(sequence, sequence.length):
            return ()
        return self._cursors[sequence.choice].forced[: self._room(sequence)]

    def max_draft(self, sequence: Sequence) -> int:
        """A grammar allows a draft only while its mask stays the same."""
        return self._room(sequence) if self.keeps_mask(sequence) else 0

    def describe(self, sequence: Sequence, step: Step, sample: int, token_row: int) -> None:
        super().describe(sequence, step, sample, token_row)
        position = sequence.length - 1
        if step.samples.is_decode(sample) and not self._knows_mask(sequence, position):
            step.masks.add_late(sample, sequence)
            self._skips[sequence.choice].note_late_sample(sequence, position)
        elif mask := self._mask(sequence, position):
            step.masks.add(sample, mask)

    def late_mask(self, sequence: Sequence, position: int) -> bytes | None:
        return self._mask(sequence, position) if self._knows_mask(sequence, position) else None

    def receive(
        self, sequence: Sequence, token: int, details: TokenDetails, batch: PersistentBatch
    ) -> None:
        if self._rules:
            self._rules.note_token(sequence.choice, token, len(sequence.tokens))
        super().receive(sequence, token, details, batch)
        if (cursor := self._cursors.get(sequence.choice)) and sequence.is_running:
            cursor.advance()
            if not cursor.is_known:
                self._outputs.events.append(MaskWanted(self.request.id, sequence.choice, token))

    def awaits_mask(self, sequence: Sequence) -> bool:
        return bool(self._cursors) and not self._cursors[sequence.choice].is_known

    def keeps_mask(self, sequence: Sequence) -> bool:
        return not self._cursors or self._cursors[sequence.choice].is_repeating

    def note_skip(self, sequence: Sequence) -> None:
        self._skips[sequence.choice].note_skip(len(sequence.tokens))

    def _stop_ids(self, sequence: Sequence) -> frozenset[int]:
        if not (cursor := self._cursors.get(sequence.choice)):
            return super()._stop_ids(sequence)
        return frozenset() if cursor.forced else cursor.end_ids(len(sequence.tokens))

    def _knows_mask(self, sequence: Sequence, position: int) -> bool:
        """Whether the confirmed tokens decide the position's mask.

        A grammar's forced tokens would decide some later masks too. But worker.proto promises that
        the sample after a skipped one gets no mask, so a mask waits for the previous result.
        """
        if self._cursors:
            return position == len(sequence.tokens) and not self.awaits_mask(sequence)
        return not self._rules or position < self._rules.first_unknown(sequence)

    def _room(self, sequence: Sequence) -> int:
        """How many forced or drafted tokens may join the sequence's next chunk."""
        end = self._rules.first_unknown(sequence) if self._rules else sequence.stop_len
        return max(0, min(end, sequence.stop_len) - sequence.length - 1)

    def _mask(self, sequence: Sequence, position: int) -> bytes | None:
        cursor = self._cursors.get(sequence.choice)
        mask = cursor.mask(position, position - len(sequence.tokens)) if cursor else None
        return self._rules.mask(sequence, position, mask) if self._rules else mask

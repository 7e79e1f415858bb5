"""Puts drafts into a worker's steps, and keeps the tokens that the sampler agrees with."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from weakref import WeakKeyDictionary

from octavo_common import wire
from octavo_scheduler.core.batch.persistent_batch import PersistentBatch
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.request.draft import Draft
from octavo_scheduler.core.request.state import RequestState, Sequence
from octavo_scheduler.core.speculation.depth import Acceptance, DepthPolicy, Load
from octavo_scheduler.core.speculation.draft_model import ModelDrafter
from octavo_scheduler.core.speculation.drafter import Drafter
from octavo_scheduler.core.speculation.ngrams import NgramDrafter
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.core.tasks.task import Task
from octavo_scheduler.outputs import TokenDetails

_MAX_DEPTH = 15  # unless the depth is fixed
_MASK_STEPS = 2  # a draft needs its mask first: one step for the pending token, one for its mask


class Speculator:
    """One worker's speculation. For each step: `choose`, `add_draft`, `complete`, and `verify`.

    A drafted token is one more row of its sequence's chunk, and every row gets an ordinary sample.
    The sample after a drafted token counts only if the sample before chose that same token. It then
    equals what a step of its own would have given, so no draft can change an answer.
    """

    def __init__(
        self,
        limits: Limits,
        batch: PersistentBatch,
        tasks: Mapping[RequestState, Task],
        counts: Counter[str],
    ) -> None:
        settings = limits.speculation
        self._batch = batch
        self._tasks = tasks
        self._counts = counts
        self._block_size = limits.block_size
        self.drafter: Drafter | None = None
        if settings.method:
            is_model = settings.method == "draft"
            self.drafter = ModelDrafter(limits, settings) if is_model else NgramDrafter()
        self._max_depth = settings.fixed_depth or _MAX_DEPTH
        if limits.state_blocks:
            self._max_depth = min(self._max_depth, limits.max_state_lag)
        self._max_samples = wire.max_samples(limits.max_num_seqs)
        self._policy = None
        if not settings.fixed_depth:
            self._policy = DepthPolicy(settings.step_seconds, settings.draft_step_seconds)
        self._acceptances = WeakKeyDictionary[Sequence, Acceptance]()
        self.chosen: dict[Sequence, Draft] = {}  # for the step being planned
        self._load = Load(0, 0, set())  # as that step's planning began
        self._spare_samples = 0
        self._uncounted: list[tuple[int, int]] = []  # accepted tokens, for the worker's penalties

    def choose(self, requests: Collection[RequestState], load: Load, waits_for_masks: bool) -> None:
        """Decides the next step's drafts. A chosen sequence sits out until its mask is known."""
        assert self.drafter
        self._load = load
        self._spare_samples = self._max_samples - load.num_rows
        drafts: dict[Sequence, Draft] = {}
        if requests and (not self._policy or self._policy.could_pay(load.num_rows)):
            sequences = (sequence for request in requests for sequence in request.sequences)
            drafts = {s: draft for s in sequences if (draft := self._propose(s, waits_for_masks))}
        if drafts and self._policy:
            self._policy.cut(drafts, self._acceptance, load)
        ready = [s for s in drafts if self._tasks[s.request].can_sample(s, allows_late_masks=False)]
        self.drafter.prepare({each: drafts[each] for each in ready if drafts[each].tokens})
        self.chosen = {each: draft for each, draft in drafts.items() if draft.tokens}
        for sequence in self.chosen:
            self._batch.interrupt(sequence)

    def add_draft(self, step: Step, sequence: Sequence, sample: int, budget: int) -> list[int]:
        """Puts the sequence's draft, if any, into the step. Returns the tokens to add to its chunk.

        `sample` is the sequence's own sample, which will check the first of those tokens.
        """
        if not (draft := self.chosen.get(sequence)):
            return []
        blocks = self._batch.blocks
        # Each sequence can still extend its table once, so that no draft causes a preemption.
        spare = max(0, blocks.num_free_indexes - self._load.num_rows) * self._block_size
        room = blocks.capacity(sequence) + spare - sequence.num_computed
        draft.cut_to(max(0, min(budget, room, self._spare_samples)))
        self._spare_samples -= len(draft.tokens)
        if draft.tokens:
            draft.first_sample = sample
            sequence.draft = step.drafts.by_sequence[sequence] = draft
        return draft.tokens

    def complete(self, step: Step) -> None:
        """Adds the drafter's work and the newly accepted tokens to a step that is full."""
        assert self.drafter
        self.drafter.complete(step)
        if self.chosen and (drafting := {each.request for each in step.drafts.by_sequence}):
            step.drafts.is_awaited = self._load.waits_for(len(drafting | self._load.drafting))
        if self._uncounted:
            uncounted, self._uncounted = self._uncounted, []
            step.edits.accepted_tokens += [e for e in uncounted if e[0] not in step.released]

    def verify(
        self, sequence: Sequence, take: Callable[[Sequence, int, TokenDetails], None]
    ) -> None:
        """Calls `take` with each sample of the sequence's draft, until one follows a wrong token.

        If a mask is awaited, the rest of the draft stays with the sequence, for a later call.
        """
        draft, task = sequence.draft, self._tasks[sequence.request]
        while draft and sequence.draft is draft and draft.samples:
            index = len(draft.tokens) - len(draft.samples)  # of the token before the next sample
            token, logprobs = draft.samples[0]
            if index < 0:
                details = TokenDetails(logprobs, num_drafted=len(draft.tokens))
                counts = {"drafts": 1, "draft_tokens": len(draft.tokens)}
            else:
                is_right = sequence.tokens[-1] == draft.tokens[index]
                if is_right and task.awaits_mask(sequence):
                    return
                is_accepted = is_right and task.keeps_mask(sequence)
                self._acceptance(sequence).note(draft.chances[index], is_accepted)
                if not is_accepted:
                    self._batch.roll_back(sequence)
                    return
                details, counts = TokenDetails(logprobs, is_speculated=True), {"accepted_tokens": 1}
                if sequence.request.params.sampling.has_penalty:
                    self._uncounted.append((sequence.id, token))
            draft.samples.popleft()
            if not draft.samples:
                sequence.draft = None
            if token != wire.NO_TOKEN:
                self._counts.update(counts)
            take(sequence, token, details)

    def _propose(self, sequence: Sequence, waits_for_masks: bool) -> Draft | None:
        assert self.drafter
        if not sequence.has_sampled or sequence.draft:
            return None
        task = self._tasks[sequence.request]
        depth = min(self._max_depth, task.max_draft(sequence))
        draft = self.drafter.propose(sequence, depth) if depth > 0 else None
        if draft and task.needs_last_token and not waits_for_masks:
            draft.mask_steps = _MASK_STEPS
        return draft

    def _acceptance(self, sequence: Sequence) -> Acceptance:
        if not (acceptance := self._acceptances.get(sequence)):
            acceptance = self._acceptances[sequence] = Acceptance()
        return acceptance

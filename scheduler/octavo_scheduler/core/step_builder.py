"""Fills one step with the tokens and samples that the planner has decided on."""

import numpy as np

from octavo_scheduler.core.kv.states import StateManager
from octavo_scheduler.core.request.state import Sequence
from octavo_scheduler.core.step.forward import Forward
from octavo_scheduler.core.step.samples import Forced, Samples
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.core.tasks.task import Task
from octavo_scheduler.core.worker_state import WorkerState


class StepBuilder:
    """Starts a step with all of its decodes at once, and then adds longer chunks one by one.

    Every sequence that it is given must have the blocks for its next chunk.
    """

    def __init__(self, worker: WorkerState, step: Step, due: list[Sequence]) -> None:
        """Decodes the steady rows, and then the `due` sequences, whose tasks get a say."""
        self._worker = worker
        self.step = step
        self._batch = batch = worker.batch
        self._tasks = tasks = worker.shared.tasks
        steady = batch.steady_rows()
        for sequence in due:
            batch.prepare_decode(sequence, tasks[sequence.request].horizon(sequence))
        rows = np.concatenate((steady, [sequence.row for sequence in due])) if due else steady
        decodes, positions = batch.decode(rows)
        step.forward = Forward(worker.limits.block_size, decodes)
        step.samples = Samples(rows, positions)
        self._starts: dict[Sequence, int] = {}  # of the chunks whose states may need a say
        if batch.blocks.states:
            at_boundary = rows[(positions - 1) % worker.limits.block_size == 0].tolist()
            for sequence in (*map(batch.sequences.__getitem__, at_boundary), *due):
                self._starts[sequence] = sequence.num_computed - 1
        for index, sequence in enumerate(due, len(steady)):
            if not sequence.is_on_worker:
                step.forward.add_table(sequence, sequence.num_computed - 1)
            tasks[sequence.request].describe(sequence, step, index, index)

    @property
    def budget(self) -> int:
        """How many more tokens the step may take."""
        return self._worker.limits.max_num_batched_tokens - self.step.forward.num_tokens

    def add_chunk(self, sequence: Sequence, count: int, num_behind: int) -> None:
        """Adds the sequence's next `count` tokens, and its samples if those are its last tokens.

        Forced or drafted tokens may follow, but leave a token for each of `num_behind` sequences.
        """
        step, request = self.step, sequence.request
        start, scores = sequence.num_computed, range(0)
        self._starts[sequence] = start
        if (unscored := request.unscored) and sequence is request.sequences[0]:
            first, end = max(start, unscored.start), min(start + count, unscored.stop)
            following = request.prompt[first + 1 : end + 1]
            row = step.forward.num_tokens + first - start
            scores = step.logprobs.add_scores(row, following, request.params)
        step.forward.add_chunk(sequence, count, scores)
        if sequence.num_computed < sequence.length:
            return
        task, choices = self._tasks[request], [sequence]
        if not sequence.has_sampled:
            sequence.has_sampled = True
            choices = task.begin(sequence, step, self._batch)
        spare = self.budget - num_behind
        if len(choices) == 1 and self._worker.waits_for_masks:
            self._add_forced_tokens(sequence, task.forced_tokens(sequence)[: max(0, spare)])
        for choice in choices:
            self._sample(choice, task)
        for token in self._worker.speculator.add_draft(
            step, sequence, len(step.samples) - 1, spare
        ):
            self._batch.blocks.try_extend(sequence)
            step.forward.extend_chunk(sequence, token)
            self._sample(sequence, task)

    def close(self) -> Step:
        step, batch = self.step, self._batch
        step.samples.close(batch)
        if batch.blocks.states:
            self._advance_states(batch.blocks.states)
        if batch.released:
            step.released, batch.released = batch.released, []
        if self._worker.speculator.drafter:
            self._worker.speculator.complete(step)
        return step

    def _advance_states(self, states: StateManager) -> None:
        """A drafted token may be dropped, and so may a pending token before a late sample."""
        step = self.step
        for sequence, start in self._starts.items():
            is_late = bool(step.extras) and sequence in step.masks.owed
            num_unsure = len(sequence.draft.tokens) if sequence.draft else int(is_late)
            if change := states.advance(sequence, start, num_unsure):
                step.state_changes.append(change)
            if num_unsure:  # a steady row's state must not lag
                self._batch.interrupt(sequence)
        states.snapshots.unpin_all()

    def _sample(self, sequence: Sequence, task: Task) -> None:
        row = self.step.forward.num_tokens - 1
        task.describe(sequence, self.step, self.step.samples.add(sequence, row), row)

    def _add_forced_tokens(self, sequence: Sequence, tokens: tuple[int, ...]) -> None:
        """A forced token that gets no block here is sampled later, under a mask of one token."""
        step, params = self.step, sequence.request.params
        for token in tokens:
            if not self._batch.blocks.try_extend(sequence):
                break
            row = step.forward.num_tokens - 1
            score = step.logprobs.add_forced(row, token, params) if params.logprobs else None
            if params.sampling.has_penalty:
                step.edits.forced_tokens.append((sequence.id, token))
            step.samples.forced.append(Forced(sequence, sequence.epoch, token, score))
            step.forward.extend_chunk(sequence, token)
            sequence.add_pending()

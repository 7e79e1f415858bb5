"""Ordinary generation: one prefill, then `n` choices that share its blocks."""

from octavo_scheduler.core.decoding import sampling
from octavo_scheduler.core.kv.block_manager import BlockManager
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.sequence_group import SequenceGroup, StepBuilder
from octavo_scheduler.outputs import Finish, Logprobs, Token


class ParallelSampling(SequenceGroup):
    _has_forked = False

    @property
    def num_seq_slots(self) -> int:
        return len(self.sequences) if self._has_forked else self.params.n

    def sample(self, sequence: Sequence, step: StepBuilder, block_manager: BlockManager) -> None:
        choices = [sequence]
        if not self._has_forked:  # every choice draws its first token from the same logits
            self._has_forked = True
            for index in range(1, self.params.n):
                choices.append(block_manager.fork(sequence))
                choices[-1].choice = index
            self.sequences = choices
        for choice in choices:
            choice.expect_token(step.add_sample(self, choice, self.params.generated_logprobs))
        is_plain = len(self.sequences) == 1 and not self.params.logprobs
        self.uses_fast_path = is_plain and sampling.is_past_edits(self, sequence)

    def receive(
        self, sequence: Sequence, token: int, logprobs: Logprobs | None, block_manager: BlockManager
    ) -> list[Token]:
        length, finish = sequence.confirm_token(token), None
        if token in self.params.stop_ids:
            finish = Finish.STOP
        elif length == sequence.max_len:
            finish = Finish.LENGTH
        if finish:
            self.end(sequence, block_manager)
        return [Token(self.key, sequence.choice, token, logprobs, finish)]

"""Ordinary generation: one prefill, then `n` choices that share its blocks."""

from octavo_scheduler.core import sampling
from octavo_scheduler.core.events import Finish, Logprobs, Token
from octavo_scheduler.core.group import Group, Sampler
from octavo_scheduler.core.memory import Memory
from octavo_scheduler.core.sequence import Sequence


class ParallelSampling(Group):
    _has_forked = False

    @property
    def num_seats(self) -> int:
        return len(self.sequences) if self._has_forked else self.params.n

    def sample(self, sequence: Sequence, step: Sampler, memory: Memory) -> None:
        choices = [sequence]
        if not self._has_forked:  # every choice draws its first token from the same logits
            self._has_forked = True
            for index in range(1, self.params.n):
                choices.append(memory.fork(sequence))
                choices[-1].choice = index
            self.sequences = choices
        for choice in choices:
            choice.expect_token(step.add_sample(self, choice, self.params.generated_logprobs))
        is_plain = len(self.sequences) == 1 and not self.params.logprobs
        self.is_steady = is_plain and sampling.is_past_edits(self, sequence)

    def receive(
        self, sequence: Sequence, token: int, logprobs: Logprobs | None, memory: Memory
    ) -> list[Token]:
        length, finish = sequence.confirm_token(token), None
        if token in self.params.stop_ids:
            finish = Finish.STOP
        elif length == sequence.max_len:
            finish = Finish.LENGTH
        if finish:
            self.end(sequence, memory)
        return [Token(self.key, sequence.choice, token, logprobs, finish)]

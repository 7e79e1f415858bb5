"""One step for a worker: builds its message, and reads the answer to it."""

import hashlib
import math
import struct
from array import array
from collections.abc import Iterator

import numpy as np

from octavo_common import wire
from octavo_common.protos import worker_pb2
from octavo_scheduler.core.events import Logprobs
from octavo_scheduler.core.sequence import Sequence


def draw(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1). Being a pure function, it survives preemption and migration."""
    digest = hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


class Step:
    def __init__(self, step_id: int, block_size: int) -> None:
        self.id, self._block_size = step_id, block_size
        self.admitted: list[str] = []  # keys
        self._token_ids, self._block_tables = array("i"), array("i")
        self._query_lens, self._context_lens = array("i"), array("i")
        self._samples: list[wire.Sample] = []
        self._edits: list[worker_pb2.LogitEdit] = []
        self._sampled: list[tuple[Sequence, int]] = []  # each with its epoch

    @property
    def num_tokens(self) -> int:
        return len(self._token_ids)

    def add_chunk(self, sequence: Sequence, count: int) -> None:
        """Computes the sequence's next `count` tokens, and samples if they are its last."""
        end = sequence.num_computed_tokens + count
        self._token_ids += sequence.tokens[sequence.num_computed_tokens : end]
        self._block_tables += sequence.block_table[: -(-end // self._block_size)]
        self._query_lens.append(count)
        self._context_lens.append(end)
        sequence.num_computed_tokens = end
        if end == len(sequence.tokens):
            self._add_sample(sequence)

    def _add_sample(self, sequence: Sequence) -> None:
        index, params = len(self._samples), sequence.params
        sampling = params.sampling
        self._samples.append(
            wire.Sample(
                self.num_tokens - 1,
                sampling.temperature,
                sampling.top_k,
                sampling.top_p,
                sampling.min_p,
                draw(sampling.seed, 0, len(sequence.tokens)) if sampling.temperature else 0.0,
                wire.NO_LOGPROBS if params.top_logprobs is None else params.top_logprobs,
            )
        )
        if edit := _logit_edit(sequence, index):
            self._edits.append(edit)
        self._sampled.append((sequence, sequence.epoch))
        sequence.expect_token(index)

    def message(self) -> worker_pb2.Step:
        return worker_pb2.Step(
            id=self.id,
            token_ids=self._token_ids.tobytes(),
            query_lens=self._query_lens.tobytes(),
            context_lens=self._context_lens.tobytes(),
            block_tables=self._block_tables.tobytes(),
            samples=np.array(self._samples, wire.SAMPLE).tobytes(),
            edits=self._edits,
        )

    def is_answered_by(self, result: worker_pb2.StepResult, vocab_size: int) -> bool:
        num_logprobs = sum(sample.top_logprobs + 1 for sample in self._samples)
        sizes = (len(result.token_ids), len(result.logprob_ids), len(result.logprobs))
        if result.id != self.id or sizes != (4 * len(self._samples), *[4 * num_logprobs] * 2):
            return False
        tokens, alternatives = wire.ints(result.token_ids), wire.ints(result.logprob_ids)
        ids = np.concatenate([tokens[tokens != wire.NO_TOKEN], alternatives])
        return bool(((ids >= 0) & (ids < vocab_size)).all())

    def read(
        self, result: worker_pb2.StepResult
    ) -> Iterator[tuple[Sequence, int, Logprobs | None]]:
        """Each token, but for those of sequences that have stopped or moved in the meantime."""
        ids, values = wire.ints(result.logprob_ids).tolist(), wire.floats(result.logprobs).tolist()
        logprobs, end = list(zip(ids, values, strict=True)), 0
        rows = zip(self._sampled, self._samples, wire.ints(result.token_ids).tolist(), strict=True)
        for (sequence, epoch), sample, token in rows:
            start, end = end, end + sample.top_logprobs + 1
            if sequence.epoch == epoch:
                yield sequence, token, logprobs[start:end] or None


def _logit_edit(sequence: Sequence, sample: int) -> worker_pb2.LogitEdit | None:
    params, sampling = sequence.params, sequence.params.sampling
    bias = sampling.logit_bias
    if len(sequence.tokens) - sequence.num_prompt_tokens < params.min_tokens:
        bias = {**bias, **dict.fromkeys(params.stop_ids, -math.inf)}
    if not bias and not sampling.has_penalty:
        return None
    return worker_pb2.LogitEdit(
        sample=sample,
        bias_ids=array("i", bias).tobytes(),
        bias_values=array("f", bias.values()).tobytes(),
        history=sequence.tokens.tobytes() if sampling.has_penalty else b"",
        num_prompt_tokens=sequence.num_prompt_tokens,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
    )

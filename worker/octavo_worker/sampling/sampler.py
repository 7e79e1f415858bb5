"""One step's sampling and scoring. Each row has its own settings.

What it needs is worked out on the host first, so that it can travel with the rest of the step, and
nothing afterwards waits for the device.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step, StepResult
from octavo_kernels.interface import Backend, Sampling
from octavo_worker.execution.staging import Tensors
from octavo_worker.sampling.logit_edits import LogitEdits

_SCORED_ROWS = 64  # at a time: the logits of a whole prompt would take gigabytes
_LEAST_LOGPROB = -1e30  # JSON has no infinity


class Sampler:
    def __init__(self, backend: Backend, vocab_size: int, step: Step) -> None:
        self._backend, self._vocab_size, self._step_id = backend, vocab_size, step.id
        samples, scores = (
            np.frombuffer(step.samples, wire.SAMPLE),
            np.frombuffer(step.scores, wire.SCORE),
        )
        self.has_samples, self._edits = len(samples) > 0, LogitEdits(step.edits)
        (wanting,) = np.nonzero(samples["top_logprobs"] != wire.NO_LOGPROBS)
        self._score_slices = [
            slice(i, i + _SCORED_ROWS) for i in range(0, len(scores), _SCORED_ROWS)
        ]
        # How many alternatives each row wants, for each call that gives logprobs.
        self._tops = [scores["top_logprobs"][rows] for rows in self._score_slices]
        self.arrays: dict[str, NDArray[Any]] = dict(self._edits.arrays)
        if len(scores):
            self.arrays |= {"scored_rows": scores["token_index"], "scored_tokens": scores["token"]}
        if len(samples):
            self.arrays |= {field.name: samples[field.name] for field in fields(Sampling)}
            self.arrays["sampled_rows"] = samples["token_index"]
        if len(wanting):
            self.arrays["wanting_logprobs"] = wanting
            self._tops.append(samples["top_logprobs"][wanting])

    def score(self, logits_of: Callable[[Tensor], Tensor], staged: Tensors) -> Iterator[Tensor]:
        for rows, tops in zip(self._score_slices, self._tops, strict=False):
            logits, tokens = logits_of(staged["scored_rows"][rows]), staged["scored_tokens"][rows]
            yield from self._backend.logprobs(logits, self._vocab_size, tokens, int(tops.max()))

    def choose(
        self, logits: Tensor, staged: Tensors, resolve: Callable[[Tensor], Tensor]
    ) -> Tensor:
        sampling = Sampling(*(staged[field.name] for field in fields(Sampling)))
        with self._edits.applied(logits, staged, resolve):
            return self._backend.sample(logits, self._vocab_size, sampling)

    def logprobs(self, logits: Tensor, tokens: Tensor, staged: Tensors) -> tuple[Tensor, ...]:
        if (rows := staged.get("wanting_logprobs")) is None:
            return ()
        if len(rows) < len(tokens):
            logits, tokens = logits[rows], tokens[rows]
        top = int(self._tops[-1].max())
        return self._backend.logprobs(logits, self._vocab_size, tokens.clamp(min=0), top)

    def result(self, outputs: list[NDArray[np.int32]]) -> StepResult:
        """From the ids and logprobs of `score`, those of `logprobs`, and then any tokens."""
        tokens = outputs.pop().tobytes() if self.has_samples else b""
        ids, logprobs = [], []
        for tops, its_ids, bits in zip(self._tops, outputs[::2], outputs[1::2], strict=True):
            wanted = np.arange(its_ids.shape[1]) <= tops[:, None]
            ids.append(its_ids[wanted].tobytes())
            logprobs.append(bits[wanted].view(np.float32).clip(min=_LEAST_LOGPROB).tobytes())
        return StepResult(
            id=self._step_id,
            token_ids=tokens,
            logprob_ids=b"".join(ids),
            logprobs=b"".join(logprobs),
        )

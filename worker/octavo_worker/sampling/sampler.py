"""One step's sampling and prompt logprobs."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step, StepResult
from octavo_kernels.interface import NO_ROW, Backend, Sampling, TokenMasks
from octavo_worker.execution.staging import Arrays, Tensors
from octavo_worker.sampling.logit_edits import LogitEditor

SCORED_ROWS = 64  # at a time: the logits of a whole prompt would take gigabytes
_MIN_LOGPROB = -1e30  # JSON has no infinity
_SAMPLING_FIELDS = [field.name for field in fields(Sampling)]
# All that `choose_tokens` and the head read. Only the last has a size that `padded` does not fix.
PLAIN_INPUTS = ("sampled_rows", *_SAMPLING_FIELDS, "masked_samples", "mask_rows", "masks")

LogitsOf = Callable[[Tensor], Tensor]  # from rows of the step to their logits


class _LogprobBatch(NamedTuple):
    """The rows of one call to `Backend.logprobs`."""

    name: str
    top_logprobs: NDArray[np.int32]  # how many alternatives each row wants

    @property
    def ids(self) -> str:
        """The name of the call's token ids among the step's outputs."""
        return f"{self.name} ids"

    @property
    def values(self) -> str:
        """The name of its logprobs."""
        return f"{self.name} logprobs"


class Sampler:
    """Turns one step's logits into its result. Each row has its own settings.

    It works out all that it needs on the host first, as `arrays`. Those are staged with the rest of
    the step, so nothing afterwards waits for the device.
    """

    def __init__(
        self,
        backend: Backend,
        vocab_size: int,
        step: Step,
        positions: NDArray[np.int32],
        editor: LogitEditor,
    ) -> None:
        self._backend = backend
        self._vocab_size = vocab_size
        self._step_id = step.id
        self._editor = editor
        self.arrays: dict[str, NDArray[Any]] = {}

        scores = np.frombuffer(step.scores, wire.SCORE)
        self._score_batches = [
            _LogprobBatch(f"score {start}", scores["top_logprobs"][start : start + SCORED_ROWS])
            for start in range(0, len(scores), SCORED_ROWS)
        ]
        if len(scores):
            self.arrays |= {"scored_rows": scores["row"], "scored_tokens": scores["token"]}

        samples = np.frombuffer(step.samples, wire.SAMPLE)
        edits = editor.arrays(samples, positions)
        if len(samples):
            self.arrays |= {name: samples[name] for name in _SAMPLING_FIELDS}
            self.arrays |= {"sampled_rows": samples["row"], **edits}
        if step.masks:
            rows, mask_rows = wire.ints(step.masked_samples).reshape(-1, 2).T
            masks = wire.ints(step.masks)
            self.arrays |= {"masked_samples": rows, "mask_rows": mask_rows, "masks": masks}
        (wanting,) = np.nonzero(samples["top_logprobs"] != wire.NO_LOGPROBS)
        self._sample_batch = _LogprobBatch("sample", samples["top_logprobs"][wanting])
        if len(wanting):
            self.arrays["samples_with_logprobs"] = wanting
        # How many samples a graph could choose: all, unless any has an edit or wants logprobs.
        self.num_plain = 0 if edits or len(wanting) else len(samples)

    def score(self, logits_of: LogitsOf, staged: Tensors) -> dict[str, Tensor]:
        """Computes the prompt logprobs. Returns outputs for `result`."""
        outputs: dict[str, Tensor] = {}
        for index, batch in enumerate(self._score_batches):
            part = slice(index * SCORED_ROWS, (index + 1) * SCORED_ROWS)
            logits = logits_of(staged["scored_rows"][part])
            outputs |= self._logprobs(batch, logits, staged["scored_tokens"][part])
        return outputs

    def sample(
        self, logits_of: LogitsOf, staged: Tensors, agree: Callable[[Tensor], Tensor]
    ) -> dict[str, Tensor]:
        """Chooses the tokens, and computes their logprobs. Returns outputs for `result`."""
        if "sampled_rows" not in staged:
            return {}
        logits = logits_of(staged["sampled_rows"])
        wanting = staged.get("samples_with_logprobs")
        raw_logits = None if wanting is None else logits[wanting]  # logprobs ignore the edits
        self._editor.edit(logits, staged)
        # Masks come after the edits, so that no bias can undo one.
        tokens = agree(choose_tokens(self._backend, self._vocab_size, logits, staged))
        self._editor.count(tokens, staged)
        outputs = {"tokens": tokens}
        if raw_logits is not None:
            outputs |= self._logprobs(self._sample_batch, raw_logits, tokens[wanting].clamp(min=0))
        return outputs

    def result(self, outputs: Mapping[str, NDArray[np.int32]]) -> StepResult:
        """The step's result, from the downloaded outputs of `score` and `sample`."""
        ids = []
        logprobs = []
        for batch in (*self._score_batches, self._sample_batch):
            if batch.ids in outputs:
                wanted = np.arange(outputs[batch.ids].shape[1]) <= batch.top_logprobs[:, None]
                ids.append(outputs[batch.ids][wanted].tobytes())
                values = outputs[batch.values][wanted].view(np.float32)
                logprobs.append(values.clip(min=_MIN_LOGPROB).tobytes())
        return StepResult(
            id=self._step_id,
            token_ids=outputs["tokens"].tobytes() if "tokens" in outputs else b"",
            logprob_ids=b"".join(ids),
            logprobs=b"".join(logprobs),
        )

    def _logprobs(self, batch: _LogprobBatch, logits: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        top = int(batch.top_logprobs.max())
        ids, values = self._backend.logprobs(logits, self._vocab_size, tokens, top)
        return {batch.ids: ids, batch.values: values}


def choose_tokens(backend: Backend, vocab_size: int, logits: Tensor, staged: Tensors) -> Tensor:
    """Applies any masks to the logits in place, and samples."""
    if "masks" in staged:
        bits = staged["masks"].view(-1, wire.mask_words(vocab_size))
        backend.mask_logits(logits, TokenMasks(staged["masked_samples"], staged["mask_rows"], bits))
    sampling = Sampling(**{name: staged[name] for name in _SAMPLING_FIELDS})
    return backend.sample(logits, vocab_size, sampling)


def padded(arrays: Arrays, size: int, vocab_size: int) -> Arrays:
    """`Sampler.arrays` for a graph of `size` samples. Those added are greedy, and have no mask."""
    inputs: dict[str, NDArray[Any]] = {}
    for name in PLAIN_INPUTS[:-1]:
        dtype = wire.SAMPLE[name] if name in _SAMPLING_FIELDS else np.int32
        inputs[name] = np.full(size, NO_ROW if name == "masked_samples" else 0, dtype)
        own = arrays.get(name, ())
        inputs[name][: len(own)] = own
    inputs["masks"] = arrays.get("masks", np.zeros(wire.mask_words(vocab_size), np.int32))
    return inputs | {name: array for name, array in arrays.items() if name not in inputs}

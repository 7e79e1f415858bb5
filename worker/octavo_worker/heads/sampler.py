"""One step's sampling and prompt logprobs."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step, StepResult
from octavo_kernels.host_arrays import HostArray
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.sampling import NO_ROW, TokenMasks
from octavo_kernels.reference.sampling import MIN_VALUE
from octavo_worker.device.shard import Shard
from octavo_worker.device.staging import Arrays, Tensors
from octavo_worker.heads import mode_values
from octavo_worker.heads.logit_edits import EDIT_INPUTS, LogitEditor
from octavo_worker.heads.masks import mask_arrays
from octavo_worker.heads.requested_logprobs import RequestedLogprobs

SCORED_ROWS = 64  # at a time: the logits of a whole prompt would take gigabytes
GRAPH_TOP_LOGPROBS = 32  # the most that a graph gives. Only a wide beam search asks for more
_ROW, _TOP_LOGPROBS = map(wire.Sample._fields.index, ("row", "top_logprobs"))
# The arrays that the head and `TokenChooser` read, each with the value that pads it for a graph.
# Padding is greedy, and has no mask, edit or logprobs.
_BASIC_INPUTS: dict[str, np.generic | NDArray[np.int32]] = {
    "samples": wire.ints(wire.pack_samples([wire.Sample()])),
    "masked_samples": np.int32(NO_ROW),
    "mask_rows": np.int32(0),
}
_OTHER_INPUTS = EDIT_INPUTS | {"samples_with_logprobs": np.int32(0), "top_logprobs": np.int32(-1)}
# The masks come last, so their address tells a size's two graphs apart.
GRAPH_INPUTS = (*_BASIC_INPUTS, "masks")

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


_SAMPLED = _LogprobBatch("sample", np.zeros(0, np.int32))
SAMPLED_LOGPROBS = _SAMPLED.values


class TokenChooser(NamedTuple):
    """Edits, masks and samples logits. It reads only staged arrays, so a graph can hold it."""

    backend: Backend
    vocab_size: int
    editor: LogitEditor
    shard: Shard

    def __call__(self, logits: Tensor, staged: Tensors, top: int) -> dict[str, Tensor]:
        """Returns the tokens, and for rows with logprobs, the token's and up to `top` others'."""
        backend = self.backend
        wanting = staged.get("samples_with_logprobs")
        raw_logits = None if wanting is None else logits[wanting]  # logprobs ignore the edits
        if is_edited := "edited_samples" in staged:
            self.editor.edit(logits, staged)
        if "masks" in staged:  # after the edits, so that no bias can undo a mask
            bits = staged["masks"].view(-1, wire.mask_words(self.vocab_size))
            masks = TokenMasks(staged["masked_samples"], staged["mask_rows"], bits)
            backend.mask_logits(logits, masks)
        tokens = backend.sample(logits, self.vocab_size, staged["samples"])
        if self.shard.size > 1:  # all take rank 0's tokens, in case another has rounded differently
            tokens = self.shard.all_gather(tokens)[0]
        if is_edited:
            self.editor.count(tokens, staged)
        outputs = {"tokens": tokens}
        if raw_logits is not None:
            outputs[_SAMPLED.ids], outputs[_SAMPLED.values] = backend.logprobs(
                raw_logits,
                self.vocab_size,
                tokens[wanting].clamp(min=0),
                min(top, self.vocab_size),
                staged["top_logprobs"],
            )
        return outputs


class Sampler:
    """Turns one step's logits into its result. Each row has its own settings.

    It first works out its inputs on the host, as `arrays`. They are uploaded together, so nothing
    afterwards waits for the device. A step with no edit, mask or logprob needs no numpy.
    """

    _score_batches: Sequence[_LogprobBatch] = ()
    _sample_batch = _SAMPLED
    _top = 0
    _requested: RequestedLogprobs | None = None
    _mode_values: mode_values.SampleValues | None = None

    def __init__(self, chooser: TokenChooser, step: Step, positions: HostArray) -> None:
        self._chooser = chooser
        self._step = step
        words = array("i", step.samples)
        self.num_samples = len(words) // wire.SAMPLE_WORDS
        self.arrays: dict[str, HostArray] = {"samples": words} if words else {}
        editor = chooser.editor
        if editor.has_edits() or step.masks:
            self.arrays |= editor.arrays(step)
            self.arrays |= mask_arrays(step, editor.bans(step, positions), chooser.vocab_size)
        num_without = words[_TOP_LOGPROBS :: wire.SAMPLE_WORDS].count(wire.NO_LOGPROBS)
        self.has_logprobs = num_without < self.num_samples or bool(
            step.scores or step.requested_logprobs
        )
        if self.has_logprobs:
            self._plan_logprobs(step)

    def _plan_logprobs(self, step: Step) -> None:
        chooser, mode = self._chooser, step.logprobs_mode
        scores = np.frombuffer(step.scores, wire.SCORE)
        self._score_batches = [
            _LogprobBatch(f"score {start}", scores["top_logprobs"][start : start + SCORED_ROWS])
            for start in range(0, len(scores), SCORED_ROWS)
        ]
        if len(scores):
            self.arrays |= {"scored_rows": scores["row"], "scored_tokens": scores["token"]}

        samples = np.frombuffer(step.samples, wire.SAMPLE)
        (wanting,) = np.nonzero(samples["top_logprobs"] != wire.NO_LOGPROBS)
        tops = samples["top_logprobs"][wanting]
        self._sample_batch = _SAMPLED._replace(top_logprobs=tops)
        self._top = int(tops.max(initial=0))
        if len(wanting):
            self.arrays |= {"samples_with_logprobs": wanting, "top_logprobs": tops}

        if step.requested_logprobs:
            self._requested = RequestedLogprobs(
                step.requested_logprobs, mode, samples["row"], SCORED_ROWS
            )
            self.arrays |= self._requested.arrays
        if mode and len(wanting) > len(raw := wire.ints(step.raw_samples)):
            self._mode_values = mode_values.SampleValues(
                chooser.backend, chooser.vocab_size, mode, samples, wanting, raw
            )
            self.arrays |= self._mode_values.arrays

    @property
    def top(self) -> float:
        """The most alternatives that a graph would have to give. Graphs give only raw logprobs."""
        return math.inf if self._mode_values else self._top

    def score(self, logits_of: LogitsOf, staged: Tensors) -> dict[str, Tensor]:
        """Computes the prompt logprobs and the requested ones. Returns outputs for `result`."""
        outputs: dict[str, Tensor] = {}
        chooser = self._chooser
        if self._requested and not self._requested.is_processed:
            outputs |= self._requested.compute(
                chooser.backend, chooser.vocab_size, logits_of, staged
            )
        for index, batch in enumerate(self._score_batches):
            part = slice(index * SCORED_ROWS, (index + 1) * SCORED_ROWS)
            logits = logits_of(staged["scored_rows"][part])
            outputs[batch.ids], outputs[batch.values] = mode_values.entries(
                chooser.backend,
                self._step.logprobs_mode,
                logits,
                chooser.vocab_size,
                staged["scored_tokens"][part],
                int(batch.top_logprobs.max()),
            )
        return outputs

    def sample(self, logits: Tensor, staged: Tensors) -> dict[str, Tensor]:
        """Chooses each sample's token, and computes logprobs. Returns outputs for `result`."""
        chooser = self._chooser
        if not (mode := self._mode_values):
            return chooser(logits, staged, self._top)
        source = mode.source(logits)
        outputs = chooser(logits, staged, self._top)
        tokens = outputs["tokens"]
        top = min(self._top, chooser.vocab_size)
        for places, ids, values in mode.replacements(source, tokens, staged, top, SCORED_ROWS):
            outputs[_SAMPLED.ids][places] = ids
            outputs[_SAMPLED.values][places] = values
        if self._requested and self._requested.is_processed:
            processed = partial(mode.logits_of, source, tokens, staged)
            outputs |= self._requested.compute(
                chooser.backend, chooser.vocab_size, processed, staged
            )
        return outputs

    def unpadded(self, outputs: Tensors) -> dict[str, Tensor]:
        """What `sample` would return, from a graph's outputs. The tokens outlast a replay."""
        own = {"tokens": outputs["tokens"][: self.num_samples].clone()}
        if count := len(self._sample_batch.top_logprobs):
            for name in (_SAMPLED.ids, _SAMPLED.values):
                own[name] = outputs[name][:count, : 1 + self._top]
        return own

    def result(self, outputs: Mapping[str, NDArray[np.int32]]) -> StepResult:
        """The step's result, from the downloaded outputs of `score` and `sample`."""
        result = StepResult(id=self._step.id, skipped_samples=self._step.late_samples)
        if self.num_samples:
            result.token_ids = outputs["tokens"].tobytes()
        for batch in (*self._score_batches, self._sample_batch) if self.has_logprobs else ():
            if batch.ids in outputs:
                wanted = np.arange(outputs[batch.ids].shape[1]) <= batch.top_logprobs[:, None]
                result.logprob_ids += outputs[batch.ids][wanted].tobytes()
                values = outputs[batch.values][wanted].view(np.float32)
                result.logprobs += values.clip(min=MIN_VALUE).tobytes()
        if self._requested:
            result.requested_logprobs = (
                self._requested.values(outputs).clip(min=MIN_VALUE).tobytes()
            )
        return result


def samples_every_row(step: Step) -> bool:
    """Whether the step samples each of its tokens once, in order."""
    rows = array("i", step.samples)[_ROW :: wire.SAMPLE_WORDS]
    return rows.tolist() == list(range(len(step.token_ids) // 4))


def padded(arrays: Arrays, size: int, vocab_size: int) -> Arrays:
    """`Sampler.arrays` for a graph of `size` samples. Edits and logprobs share a second graph."""
    is_basic = _OTHER_INPUTS.keys().isdisjoint(arrays)
    inputs: dict[str, HostArray] = {}
    for name, padding in (_BASIC_INPUTS if is_basic else _BASIC_INPUTS | _OTHER_INPUTS).items():
        inputs[name] = values = np.full((size, padding.size), padding).ravel()
        own = arrays.get(name, ())
        values[: len(own)] = own
    inputs["masks"] = arrays.get("masks", np.zeros(wire.mask_words(vocab_size), np.int32))
    return inputs | {name: arrays[name] for name in arrays if name not in inputs}

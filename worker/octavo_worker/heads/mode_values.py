"""The values that take the place of raw logprobs, under another `--logprobs-mode`."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import logprobs_mode, wire
from octavo_kernels.interface.backend import Backend
from octavo_kernels.reference import sampling
from octavo_worker.device.staging import Arrays, Tensors

# Every other field of a sample is a filter.
_NOT_FILTERS = {"row", "sequence_id", "temperature", "draw", "top_logprobs"}
_FILTERS_OFF = {n: off for n, off in wire.Sample._field_defaults.items() if n not in _NOT_FILTERS}


def entries(
    backend: Backend, mode: str, logits: Tensor, vocab_size: int, tokens: Tensor, top: int
) -> tuple[Tensor, Tensor]:
    """As `Backend.logprobs`, but with logits if the mode asks. A row with a NaN still gives NaN."""
    ids, values = backend.logprobs(logits, vocab_size, tokens, top)
    if logprobs_mode.gives_logits(mode):
        values = torch.where(values.isnan(), values, logits.gather(1, ids.long()))
    return ids, values


class SampleValues:
    """The mode's values for the samples of one step. No row's values depend on another row."""

    def __init__(
        self,
        backend: Backend,
        vocab_size: int,
        mode: str,
        samples: NDArray[np.void],
        wanting: NDArray[np.int64],
        raw: NDArray[np.int32],
    ) -> None:
        """`wanting` lists the samples with logprobs. Those that are in `raw` get raw logprobs."""
        self._backend = backend
        self._vocab_size = vocab_size
        self._mode = mode
        self._is_processed = logprobs_mode.is_processed(mode)
        (places,) = np.nonzero(~np.isin(wanting, raw))
        self.arrays: Arrays = {"mode_samples": wanting[places], "mode_places": places}
        is_filtered = np.any([samples[name] != off for name, off in _FILTERS_OFF.items()], axis=0)
        self._has_filters = bool((is_filtered & (samples["temperature"] > 0))[wanting].any())

    def source(self, logits: Tensor) -> Tensor:
        """What to pass to `replacements`. Call this before the logits are edited in place."""
        return logits if self._is_processed else logits.clone()

    def logits_of(self, source: Tensor, tokens: Tensor, staged: Tensors, samples: Tensor) -> Tensor:
        """Some samples' logits: raw or processed, as the mode asks."""
        if not self._is_processed:
            return source[samples]
        records = staged["samples"].view(-1, wire.SAMPLE_WORDS)[samples]
        logits = sampling.scaled(source[samples], self._vocab_size, records)
        if not self._has_filters:
            return logits
        return sampling.filtered(logits, tokens[samples].clamp(min=0), records)

    def replacements(
        self, source: Tensor, tokens: Tensor, staged: Tensors, top: int, rows_at_a_time: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields indices into the samples with logprobs, with the ids and values to put there."""
        parts = (torch.split(staged[name], rows_at_a_time) for name in self.arrays)
        for samples, places in zip(*parts, strict=True):
            logits = self.logits_of(source, tokens, staged, samples)
            chosen = tokens[samples].clamp(min=0)
            yield places, *entries(self._backend, self._mode, logits, self._vocab_size, chosen, top)

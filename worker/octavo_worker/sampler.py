"""Turns logits into tokens and logprobs. Each row has its own settings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import LogitEdit
from octavo_kernels.interface import Backend, Sampling
from octavo_worker.batching import upload

ReadTokens = Callable[[bytes], NDArray[np.int32]]

_LARGEST_LOGIT = 1e30  # an extreme repetition penalty must not overflow
_LEAST_LOGPROB = -1e30  # JSON has no infinity


class Sampler:
    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self._backend, self._vocab_size = backend, vocab_size

    def choose(
        self,
        logits: Tensor,
        samples: NDArray[np.void],
        edits: Sequence[LogitEdit],
        read_tokens: ReadTokens,
    ) -> Tensor:
        sampling = Sampling(*(upload(samples[f.name], logits.device) for f in fields(Sampling)))
        if not edits:
            return self._backend.sample(logits, self._vocab_size, sampling)
        with self._edited(logits, edits, read_tokens):
            return self._backend.sample(logits, self._vocab_size, sampling)

    def logprobs(
        self, logits: Tensor, tokens: Tensor, tops: NDArray[np.int32]
    ) -> tuple[bytes, bytes]:
        """The ids and the logprobs, end to end, of the rows that want any."""
        (wanting,) = np.nonzero(tops != wire.NO_LOGPROBS)
        if not len(wanting):
            return b"", b""
        if len(wanting) < len(tops):
            rows = upload(wanting, logits.device)
            logits, tokens, tops = logits[rows], tokens[rows], tops[wanting]
        ids, values = self._backend.logprobs(
            logits, self._vocab_size, tokens.clamp(min=0), int(tops.max())
        )
        wanted = np.arange(ids.shape[1]) <= tops[:, None]
        values = values.clamp(min=_LEAST_LOGPROB)
        return ids.cpu().numpy()[wanted].tobytes(), values.cpu().numpy()[wanted].tobytes()

    @contextmanager
    def _edited(
        self, logits: Tensor, edits: Sequence[LogitEdit], read_tokens: ReadTokens
    ) -> Iterator[None]:
        """Applies biases and penalties for a while, since logprobs need the model's own logits."""
        columns = zip(
            *(self._changes(edit, read_tokens(edit.history)) for edit in edits), strict=True
        )
        rows, ids, repetition, shift = (upload(np.concatenate(c), logits.device) for c in columns)
        original = logits[rows, ids]
        penalised = torch.where(original > 0, original / repetition, original * repetition)
        logits[rows, ids] = penalised.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT) + shift
        yield
        logits[rows, ids] = original

    def _changes(
        self, edit: LogitEdit, history: NDArray[np.int32]
    ) -> tuple[NDArray[np.generic], ...]:
        """For each token that an edit touches: its row, id, repetition penalty and shift."""
        bias_ids = wire.ints(edit.bias_ids)
        ids, places = np.unique(np.concatenate([history, bias_ids]), return_inverse=True)
        in_history, in_bias = places[: len(history)], places[len(history) :]
        counts = np.bincount(in_history[edit.num_prompt_tokens :], minlength=len(ids))
        shift = -(counts * edit.frequency_penalty + (counts > 0) * edit.presence_penalty)
        shift[in_bias] += wire.floats(edit.bias_values)
        repetition = np.ones(len(ids), np.float32)
        repetition[in_history] = edit.repetition_penalty
        return np.full(len(ids), edit.sample), ids, repetition, shift.astype(np.float32)

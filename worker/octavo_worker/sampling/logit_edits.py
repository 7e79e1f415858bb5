"""Biases and penalties, as a list of the logits that they touch.

A history's newest token may be pending, and so known only to the device. It is counted there.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import LogitEdit
from octavo_worker.execution.staging import Tensors

_LARGEST_LOGIT = 1e30  # an extreme repetition penalty must not overflow
_NOTHING_PENDING = 2**31 - 1  # equals no token
_FLOATS = ("count", "seen", "bias", "presence", "frequency", "repetition")
_ENTRY = np.dtype([(n, "i4") for n in ("row", "token", "newest")] + [(n, "f4") for n in _FLOATS])


class LogitEdits:
    def __init__(self, edits: Sequence[LogitEdit]) -> None:
        self.arrays = {}
        if edits:
            entries = np.concatenate([_entries(edit) for edit in edits])
            is_pending = entries["token"] < 0
            self._num_pending = int(is_pending.sum())
            entries = np.concatenate([entries[is_pending], entries[~is_pending]])
            self.arrays = {f"edit_{name}": entries[name] for name in _ENTRY.names or ()}

    @contextmanager
    def applied(
        self, logits: Tensor, staged: Tensors, resolve: Callable[[Tensor], Tensor]
    ) -> Iterator[None]:
        """Only for a while, since logprobs need the model's own logits."""
        if not self.arrays:
            yield
            return
        rows, tokens = staged["edit_row"], resolve(staged["edit_token"])
        count, seen, bias, presence, frequency, repetition = (staged[f"edit_{n}"] for n in _FLOATS)
        is_newest = tokens == resolve(staged["edit_newest"])
        count, original = count + is_newest, logits[rows, tokens]
        penalised = torch.where(original > 0, original / repetition, original * repetition)
        edited = torch.where(is_newest | (seen > 0), penalised, original)
        edited = edited.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        edited += bias - (count * frequency + (count > 0) * presence)
        # If a pending token proves to have an entry of its own, that one is right, so it goes last.
        for part in (slice(self._num_pending), slice(self._num_pending, None)):
            logits[rows[part], tokens[part]] = edited[part]
        yield
        logits[rows, tokens] = original


def _entries(edit: LogitEdit) -> NDArray[np.void]:
    history, bias_ids = wire.ints(edit.history), wire.ints(edit.bias_ids)
    tokens, places = np.unique(np.concatenate([history, bias_ids]), return_inverse=True)
    has_pending = len(history) > 0 and history[-1] < 0
    known = places[: len(history) - has_pending]
    entries = np.zeros(len(tokens), _ENTRY)
    entries["row"], entries["token"] = edit.sample, tokens
    entries["newest"] = history[-1] if has_pending else _NOTHING_PENDING
    entries["count"] = np.bincount(known[edit.num_prompt_tokens :], minlength=len(tokens))
    entries["seen"][known] = 1
    entries["bias"][places[len(history) :]] = wire.floats(edit.bias_values)
    entries["presence"], entries["frequency"] = edit.presence_penalty, edit.frequency_penalty
    entries["repetition"] = edit.repetition_penalty
    return entries

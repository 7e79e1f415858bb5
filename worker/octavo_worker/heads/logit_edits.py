"""Changes to the logits before sampling: biases, allowed tokens, penalties and `min_tokens`."""

import copy
from array import array
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import wire
from octavo_common.protos.worker_pb2 import NewLogitEdits, Step
from octavo_kernels.host_arrays import HostArray
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.sampling import NO_ROW, LogitEdits
from octavo_worker.device.staging import Arrays, Staging, Tensors

# What a token adds to its entry in `LogitEdits.token_counts`.
_IN_PROMPT = 1
_GENERATED = 2


class _Edit(NamedTuple):
    """One sequence's value for each per-row field of the kernels' `LogitEdits`."""

    count_rows: int
    bias_rows: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float


_EDIT = wire.dtype_of(_Edit)
_NO_DRAFT = -1
# The arrays that `edit` and `count` read, each with the value that pads it for a graph.
EDIT_INPUTS: dict[str, np.generic] = {
    "edited_samples": np.int32(NO_ROW),
    **{name: _EDIT[name].type(0) for name in _Edit._fields},
    "drafted_tokens": np.int32(_NO_DRAFT),
    "counted_rows": np.int32(0),
}


class _Ban(NamedTuple):
    """Tokens that a sequence may not choose while it is shorter than `min_len`."""

    token_ids: bytes
    min_len: int


class _RowPool:
    """A device matrix whose rows are lent to sequences. Row 0 stays zero, and stands for none."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rows = torch.zeros((2, width), dtype=dtype, device=device)
        self._free = [1]
        self._holders = Counter[int]()

    def make_room(self, num_rows: int) -> None:
        """Grows the matrix, by doubling and with one copy, until that many rows are free."""
        old = self.rows
        size = len(old)
        while size - len(old) + len(self._free) < num_rows:
            size += size - 1
        if size > len(old):
            self.rows = old.new_empty((size, old.shape[1]))
            self.rows[: len(old)] = old
            self._free[:0] = reversed(range(len(old), size))

    def take(self, num_holders: int = 1) -> int:
        """Lends a zeroed row to that many sequences, and returns its index."""
        self.make_room(1)
        row = self._free.pop()
        self._holders[row] = num_holders
        self.rows[row].zero_()
        return row

    def release(self, row: int) -> None:
        if row:
            self._holders[row] -= 1
            if not self._holders[row]:
                self._free.append(row)


class LogitEditor:
    """Keeps each sequence's bias and token counts on the device, as rows of the vocabulary's width.

    It counts each token as it is sampled. So the scheduler sends a history only once, and editing a
    row costs the same however long the sequence is.
    """

    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self._backend = backend
        self._token_counts = _RowPool(vocab_size, torch.int32, backend.device)
        self._biases = _RowPool(vocab_size, torch.float32, backend.device)
        self._staging = Staging(backend.device, 0)  # so each upload gets a buffer of its own
        self._edits: dict[int, _Edit] = {}  # by sequence id
        self._bans: dict[int, _Ban] = {}
        self._counts_samples = True

    def for_drafts(self) -> "LogitEditor":
        """A view for a draft model, which applies the same edits but counts no token."""
        view = copy.copy(self)
        view._counts_samples = False
        return view

    def reserve(self, num_sequences: int) -> None:
        """Makes room for that many sequences at once, since growing would invalidate a graph."""
        for pool in (self._token_counts, self._biases):
            pool.make_room(num_sequences)

    def addresses(self) -> tuple[int, int]:
        """The addresses of the editor's tensors that a graph reads."""
        return self._token_counts.rows.data_ptr(), self._biases.rows.data_ptr()

    def has_edits(self) -> bool:
        """Whether any sequence on this worker has an edit."""
        return bool(self._edits or self._bans)

    def update(self, step: Step) -> None:
        """Forgets released sequences, adds new ones, and counts forced and accepted tokens."""
        if not (self._edits or self._bans or step.new_logit_edits):
            return
        for sequence_id in array("i", step.released):
            self._bans.pop(sequence_id, None)
            if edit := self._edits.pop(sequence_id, None):
                self._token_counts.release(edit.count_rows)
                self._biases.release(edit.bias_rows)
        for new in step.new_logit_edits:
            self._add(new)
        if pairs := step.forced_tokens + step.accepted_tokens:
            self._count_given(*wire.ints(pairs).reshape(-1, 2).T)

    def arrays(self, step: Step) -> dict[str, NDArray[Any]]:
        """The EDIT_INPUTS for one step's samples, if any has an edit.

        A sequence's samples after its first verify a draft. Until `resolve_drafts`, their
        `drafted_tokens` are the rows of the step that hold those tokens.
        """
        samples = np.frombuffer(step.samples, wire.SAMPLE)
        by_sequence = defaultdict(list)
        for index, sequence_id in enumerate(samples["sequence_id"].tolist() if self._edits else ()):
            if sequence_id in self._edits:
                by_sequence[sequence_id].append(index)
        if not by_sequence:
            return {}
        edited = np.array([index for own in by_sequence.values() for index in own], np.int32)
        sequence_ids = samples["sequence_id"][edited]
        edits = np.array([self._edits[each] for each in sequence_ids.tolist()], _EDIT)
        is_first = np.append(True, sequence_ids[1:] != sequence_ids[:-1])
        has_no_draft = is_first | (edits["count_rows"] == 0)
        is_counted = is_first
        if step.late_samples:  # those that are left have no mask, and will be skipped
            is_counted = is_first & ~np.isin(edited, wire.ints(step.late_samples))
        return {
            "edited_samples": edited,
            **{name: edits[name] for name in _Edit._fields},
            "drafted_tokens": np.where(has_no_draft, np.int32(_NO_DRAFT), samples["row"][edited]),
            "counted_rows": edits["count_rows"] * is_counted,
        }

    def bans(self, step: Step, positions: HostArray) -> dict[int, bytes]:
        """The token ids that `min_tokens` still forbids, for each sample that has any."""
        if not self._bans:
            return {}
        samples = np.frombuffer(step.samples, wire.SAMPLE)
        lengths = (np.take(positions, samples["row"]) + 1).tolist()
        return {
            index: ban.token_ids
            for index, each in enumerate(samples["sequence_id"].tolist())
            if (ban := self._bans.get(each)) and lengths[index] < ban.min_len
        }

    def edit(self, logits: Tensor, staged: Tensors) -> None:
        """Applies the edits in place to the samples' logits."""
        fields = {name: staged[name] for name in (*_Edit._fields, "drafted_tokens")}
        tables = {"token_counts": self._token_counts.rows, "biases": self._biases.rows}
        self._backend.edit_logits(logits, LogitEdits(staged["edited_samples"], **fields, **tables))

    def count(self, tokens: Tensor, staged: Tensors) -> None:
        """Adds the token of each sequence's first sample to its counts."""
        if self._counts_samples:
            rows = staged["counted_rows"]
            chosen = tokens[staged["edited_samples"]].clamp(min=0)
            self._token_counts.rows[rows, chosen] += (rows > 0).int() * _GENERATED

    def _count_given(self, sequence_ids: NDArray[np.int32], tokens: NDArray[np.int32]) -> None:
        counts = self._token_counts.rows
        rows = np.array([self._edits[each].count_rows for each in sequence_ids.tolist()], np.int64)
        places = self._upload(rows * counts.shape[1] + tokens)
        counts.view(-1).index_add_(0, places, counts.new_full(places.shape, _GENERATED))

    def _add(self, new: NewLogitEdits) -> None:
        sequence_ids = wire.ints(new.sequence_ids).tolist()
        if new.banned_ids:
            self._bans |= dict.fromkeys(sequence_ids, _Ban(new.banned_ids, new.min_len))
        has_bias = new.bias_ids or new.allowed_ids
        if has_bias or new.prompt:
            bias_row = self._add_bias(new, len(sequence_ids)) if has_bias else 0
            count_rows = self._add_counts(new) if new.prompt else [0] * len(sequence_ids)
            penalties = new.repetition_penalty, new.presence_penalty, new.frequency_penalty
            for sequence_id, count_row in zip(sequence_ids, count_rows, strict=True):
                self._edits[sequence_id] = _Edit(count_row, bias_row, *penalties)

    def _add_bias(self, new: NewLogitEdits, num_sequences: int) -> int:
        """A token that is not allowed gets a bias of -inf."""
        row = self._biases.take(num_sequences)
        biases = self._biases.rows[row]
        if new.allowed_ids:
            biases.fill_(-torch.inf).index_fill_(
                0, self._upload(wire.ints(new.allowed_ids)).long(), 0
            )
        if new.bias_ids:
            biases[self._upload(wire.ints(new.bias_ids))] += self._upload(
                wire.floats(new.bias_values)
            )
        return row

    def _add_counts(self, new: NewLogitEdits) -> list[int]:
        self._token_counts.make_room(len(new.outputs))
        rows = [self._token_counts.take() for _ in new.outputs]
        prompt = self._upload(wire.ints(new.prompt)).long()
        for row, output in zip(rows, new.outputs, strict=True):
            counts = self._token_counts.rows[row].index_fill_(0, prompt, _IN_PROMPT)
            if output:
                tokens = self._upload(wire.ints(output))
                counts.index_add_(0, tokens, torch.full_like(tokens, _GENERATED))
        return rows

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return self._staging.upload({"values": values})["values"]


def resolve_drafts(arrays: Arrays, staged: Tensors, token_ids: Tensor) -> None:
    """Replaces the rows in `drafted_tokens` with their tokens, which only the device may know."""
    if np.max(arrays["drafted_tokens"]) > _NO_DRAFT:
        rows = staged["drafted_tokens"]
        rows.copy_(torch.where(rows > _NO_DRAFT, token_ids[rows], rows))

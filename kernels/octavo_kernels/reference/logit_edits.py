"""`Backend.edit_logits` and `mask_logits` in torch, for the reference back end."""

import torch
from torch import Tensor

from octavo_kernels.interface.sampling import LogitEdits, TokenMasks

MAX_LOGIT = 1e30  # so that an extreme repetition penalty cannot overflow
_CHUNK_LOGITS = 1 << 21  # edited at a time, which keeps each temporary to 8 MiB


def apply(logits: Tensor, edits: LogitEdits) -> None:
    """Applies the edits in place, a few rows at a time.

    It works on whole rows, so no shape depends on the data and the host never waits for the device.
    """
    vocab_size = edits.token_counts.shape[1]
    chunk_rows = max(1, _CHUNK_LOGITS // vocab_size)
    drafted = edits.drafted_tokens.long()
    drafts = (drafted < 0).cumsum(0)  # equal for the edits of one draft
    index = torch.arange(len(drafted), device=logits.device)
    for start in range(0, len(edits.rows), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        rows = edits.rows[chunk]
        token_counts = edits.token_counts[edits.count_rows[chunk]]
        is_counted = (
            (drafts == drafts[chunk, None]) & (index <= index[chunk, None]) & (drafted >= 0)
        )
        token_counts.scatter_add_(
            1, drafted.clamp(min=0).expand(len(rows), -1), 2 * is_counted.int()
        )
        bias = edits.biases[edits.bias_rows[chunk]]
        repetition = edits.repetition_penalty[chunk, None]
        presence = edits.presence_penalty[chunk, None]
        frequency = edits.frequency_penalty[chunk, None]

        raw = logits[rows, :vocab_size]
        is_seen = token_counts != 0
        count = token_counts >> 1
        edited = torch.where(raw > 0, raw / repetition, raw * repetition)
        edited = torch.where(is_seen, edited, raw).clamp_(-MAX_LOGIT, MAX_LOGIT)
        edited += bias - (count * frequency + (count > 0) * presence)
        logits[rows, :vocab_size] = torch.where(is_seen | (bias != 0), edited, raw)


def mask(logits: Tensor, masks: TokenMasks) -> None:
    """Applies the masks in place, a few rows at a time."""
    width = min(logits.shape[1], 32 * masks.bits.shape[1])
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    chunk_rows = max(1, _CHUNK_LOGITS // width)
    for start in range(0, len(masks.rows), chunk_rows):
        rows = masks.rows[start : start + chunk_rows]
        words = masks.bits[masks.mask_rows[start : start + chunk_rows]]
        is_allowed = (words[:, :, None] >> shifts & 1).flatten(1)[:, :width].bool()
        logits[rows, :width] = torch.where(is_allowed, logits[rows, :width], -torch.inf)

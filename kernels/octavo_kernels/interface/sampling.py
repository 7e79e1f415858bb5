"""The arguments of the kernels that edit, mask and sample logits."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_common import wire

NO_ROW = -1  # the row of a padding mask or edit. Only a back end that captures graphs gets padding


def sample_field(samples: Tensor, name: str) -> Tensor:
    """A view of one field of `wire.Sample` records, which `samples` holds as int32 words."""
    words = samples.view(-1, wire.SAMPLE_WORDS)[:, wire.Sample._fields.index(name)]
    return words.view(torch.float32) if wire.SAMPLE[name].kind == "f" else words


def samples_tensor(samples: Iterable[wire.Sample], device: torch.device) -> Tensor:
    """The records as `Backend.sample` takes them."""
    return torch.tensor(wire.ints(wire.pack_samples(samples)), device=device)


@dataclass(frozen=True)
class LogitEdits:
    """Biases and penalties for some rows of logits: one edit for each row.

    An edit with no counts, or with no bias, points to a row of zeros. The edits of a draft are
    consecutive, and each one also counts the draft's tokens up to its own row.
    """

    rows: Tensor  # int32 [edits]: distinct rows of the logits, or NO_ROW
    count_rows: Tensor  # int32 [edits]: rows of token_counts
    bias_rows: Tensor  # int32 [edits]: rows of biases
    repetition_penalty: Tensor  # float32 [edits]
    presence_penalty: Tensor  # float32 [edits]
    frequency_penalty: Tensor  # float32 [edits]
    drafted_tokens: Tensor  # int32 [edits]: the token drafted since the previous edit, or -1
    # int32 [any, vocab_size]: twice the times a token was generated, plus 1 if it is in the prompt
    token_counts: Tensor
    biases: Tensor  # float32 [any, vocab_size]


@dataclass(frozen=True)
class TokenMasks:
    """The tokens that some rows of logits may choose. Rows with the same mask share it."""

    rows: Tensor  # int32 [masked]: distinct rows of the logits, or NO_ROW
    mask_rows: Tensor  # int32 [masked]: rows of bits
    bits: Tensor  # int32 [any, words]: token `t` is allowed if bit `t % 32` of word `t // 32` is 1

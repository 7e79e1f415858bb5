"""`Backend.edit_logits` and `mask_logits`. A program changes one tile of one row in place."""

import triton
import triton.language as tl

from octavo_kernels.reference.logit_edits import MAX_LOGIT

_MAX_LOGIT = tl.constexpr(MAX_LOGIT)


@triton.jit
def edit_logits(
    logits: tl.tensor,
    rows: tl.tensor,
    count_rows: tl.tensor,
    bias_rows: tl.tensor,
    repetition_penalty: tl.tensor,
    presence_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    drafted_tokens: tl.tensor,
    token_counts: tl.tensor,
    biases: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    edit = tl.program_id(0)
    row = tl.load(rows + edit).to(tl.int64)
    if row < 0:  # padding
        return
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    counts_start = tl.load(count_rows + edit).to(tl.int64) * VOCAB
    packed = tl.load(token_counts + counts_start + ids, ids < VOCAB, other=0)
    earlier = edit
    while tl.load(drafted_tokens + earlier, earlier >= 0, other=-1) >= 0:
        packed += tl.where(ids == tl.load(drafted_tokens + earlier), 2, 0)
        earlier -= 1
    bias = tl.load(biases + tl.load(bias_rows + edit).to(tl.int64) * VOCAB + ids, ids < VOCAB, 0.0)
    is_edited = ((packed != 0) | (bias != 0)) & (ids < VOCAB)
    target = logits + row * WIDTH + ids
    x = tl.load(target, ids < VOCAB)
    repetition = tl.load(repetition_penalty + edit)
    x = tl.where(packed != 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
    x = tl.where(x > _MAX_LOGIT, _MAX_LOGIT, tl.where(x < -_MAX_LOGIT, -_MAX_LOGIT, x))
    count = (packed >> 1).to(tl.float32)
    presence = (count > 0).to(tl.float32) * tl.load(presence_penalty + edit)
    tl.store(target, x + (bias - (count * tl.load(frequency_penalty + edit) + presence)), is_edited)


@triton.jit
def mask_logits(
    logits: tl.tensor,
    rows: tl.tensor,
    mask_rows: tl.tensor,
    bits: tl.tensor,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    if row < 0:  # padding
        return
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = bits + tl.load(mask_rows + tl.program_id(0)).to(tl.int64) * WORDS
    words = tl.load(mask + ids // 32, ids < 32 * WORDS, other=-1)
    is_forbidden = ((words >> ids % 32) & 1) == 0
    tl.store(logits + row * WIDTH + ids, float("-inf"), is_forbidden & (ids < WIDTH))

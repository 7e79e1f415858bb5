"""Sampling in torch, and the processed logits that no back end's sampling kernel writes out.

A token's gap is the row's maximum minus its logit, and its weight is exp(-gap / temperature).
"""

import torch
from torch import Tensor

from octavo_kernels.interface.sampling import sample_field

MIN_VALUE = -1e30  # stands for minus infinity, which JSON lacks
# Weights are added as integers of this scale, so that the order of adding cannot change a sum.
_WEIGHT_SCALE = 2.0**40


def sample(logits: Tensor, samples: Tensor) -> Tensor:
    """`Backend.sample`, for logits with no spare columns."""
    row_max, tokens = logits.max(dim=1)
    temperature = sample_field(samples, "temperature")
    if temperature.any():
        gaps = row_max[:, None] - logits
        weights = _top_k_and_top_p(gaps, (-gaps / temperature[:, None]).exp(), samples)
        cumulative = (weights * _passes_thresholds(weights, samples)).double().cumsum(dim=1)
        drawn = (cumulative <= _column(samples, "draw") * cumulative[:, -1:]).sum(dim=1)
        tokens = torch.where(temperature > 0, drawn, tokens)
    return torch.where(row_max.isfinite(), tokens, -1).int()


def scaled(logits: Tensor, vocab_size: int, samples: Tensor) -> Tensor:
    """The logits divided by their temperatures. A greedy row is unchanged."""
    temperature = _column(samples, "temperature")
    result = (logits / torch.where(temperature > 0, temperature, 1)).clamp_(min=MIN_VALUE)
    result[:, vocab_size:] = MIN_VALUE
    return result


def filtered(logits: Tensor, tokens: Tensor, samples: Tensor) -> Tensor:
    """Sets to MIN_VALUE each `scaled` logit that a filter drops. The result is batch-invariant.

    The kernels add in float32, and so may keep one more token at top-p's edge. A row's sampled
    token is therefore always kept.
    """
    top_k, top_p = _column(samples, "top_k"), _column(samples, "top_p")
    ranked = logits.sort(dim=1, descending=True).values
    weights = (ranked - ranked[:, :1]).double().exp_()
    is_kept = ranked >= ranked.gather(1, (top_k.long() - 1) % ranked.shape[1])  # 0 takes the last
    masses = (weights * is_kept * _WEIGHT_SCALE).long()
    sums = masses.cumsum(dim=1)
    is_kept &= (sums - masses < top_p.double() * sums[:, -1:]) | (top_p == 1)
    is_kept &= _passes_thresholds(weights * is_kept, samples)
    least = ranked.gather(1, (is_kept.sum(dim=1, keepdim=True) - 1).clamp(min=0))
    least = least.minimum(logits.gather(1, tokens.long()[:, None]))
    is_sampled = _column(samples, "temperature") > 0
    return logits.masked_fill((logits < least) & is_sampled, MIN_VALUE)


def _passes_thresholds(weights: Tensor, samples: Tensor) -> Tensor:
    """Applies the filters that follow top-k and top-p. Those have zeroed some of the weights."""
    return weights >= _column(samples, "min_p")


def _top_k_and_top_p(gaps: Tensor, weights: Tensor, samples: Tensor) -> Tensor:
    """Zeroes the weights that top-k and top-p drop."""
    top_k, top_p = _column(samples, "top_k"), _column(samples, "top_p")
    if (top_k > 0).any():
        weights *= _top_mask(gaps, torch.ones_like(gaps), top_k) | (top_k <= 0)
    if (top_p < 1).any():
        weights *= _top_mask(gaps, weights, top_p * weights.sum(dim=1, keepdim=True)) | (top_p >= 1)
    return weights


def _top_mask(gaps: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Marks the fewest top tokens whose weights add up to `target`, and any that tie with them.

    It bisects for the cutoff on the gaps, so nothing is sorted.
    """
    gap_bits = gaps.view(torch.int32)  # non-negative floats sort as their bits do
    too_small = torch.full_like(gap_bits[:, :1], -1)  # the largest cutoff that keeps too little
    for bit in reversed(range(31)):
        trial = too_small + (1 << bit)
        falls_short = (weights * (gap_bits <= trial)).sum(dim=1, keepdim=True) < target
        too_small = torch.where(falls_short, trial, too_small)
    return gap_bits - 1 <= too_small


def _column(samples: Tensor, name: str) -> Tensor:
    return sample_field(samples, name)[:, None]

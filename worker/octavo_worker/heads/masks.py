"""A step's token masks: those of its constraints, less the tokens that `min_tokens` bans."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step

_ALL_ALLOWED = -1  # as a word of a mask, and as the index of a mask


def mask_arrays(step: Step, bans: Mapping[int, bytes], vocab_size: int) -> dict[str, NDArray[Any]]:
    """The fields of the kernels' `TokenMasks`, if any sample has a mask. `bans` is by sample."""
    if not (step.masks or bans):
        return {}
    rows, mask_rows = wire.ints(step.masked_samples).reshape(-1, 2).T
    masks = wire.ints(step.masks)
    if bans:
        given = masks.reshape(-1, wire.mask_words(vocab_size))
        by_sample = dict(zip(rows.tolist(), mask_rows.tolist(), strict=True))
        distinct: dict[tuple[int, bytes], int] = {}
        samples = sorted(by_sample.keys() | bans.keys())
        keys = [(by_sample.get(each, _ALL_ALLOWED), bans.get(each, b"")) for each in samples]
        rows = np.array(samples, np.int32)
        mask_rows = np.array([distinct.setdefault(key, len(distinct)) for key in keys], np.int32)
        masks = np.concatenate([_without(given, *key) for key in distinct])
    return {"masked_samples": rows, "mask_rows": mask_rows, "masks": masks}


def _without(given: NDArray[np.int32], index: int, banned: bytes) -> NDArray[np.int32]:
    is_given = index != _ALL_ALLOWED
    mask = given[index].copy() if is_given else np.full(given.shape[1], _ALL_ALLOWED, np.int32)
    tokens = wire.ints(banned)
    np.bitwise_and.at(mask, tokens // 32, ~(np.int32(1) << tokens % 32))
    return mask

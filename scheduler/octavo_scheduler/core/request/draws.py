"""The random numbers that pick tokens.

Each number is a pure function of (seed, choice, position), so preemption and failover change none.
"""

import struct
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

_KEY = struct.Struct("<3q")
_WORDS_IN_DIGEST = 16
_DIGESTS_IN_PAGE = 4
PAGE = _WORDS_IN_DIGEST * _DIGESTS_IN_PAGE  # the positions whose draws are made together


def page_of_draws(seed: int, choice: int, page: int) -> NDArray[np.float32]:
    """A uniform number in [0, 1) for each of the `PAGE` positions from `page * PAGE` on."""
    indexes = range(page * _DIGESTS_IN_PAGE, (page + 1) * _DIGESTS_IN_PAGE)
    digests = [blake2b(_KEY.pack(seed, choice, index)).digest() for index in indexes]
    words = np.frombuffer(b"".join(digests), "<u4")
    return np.asarray((words >> 8) * 2**-24, np.float32)

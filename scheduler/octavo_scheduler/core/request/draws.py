"""The random numbers that pick tokens.

Each number is a pure function of (seed, choice, position), so preemption and failover change none.
"""

import struct
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

_KEY = struct.Struct("<3q")
DRAWS_IN_DIGEST = 16


def draws(seed: int, choice: int, start: int, end: int) -> NDArray[np.float32]:
    """A uniform number in [0, 1) for each position. Both bounds must be whole digests."""
    indexes = range(start // DRAWS_IN_DIGEST, end // DRAWS_IN_DIGEST)
    digests = [blake2b(_KEY.pack(seed, choice, index)).digest() for index in indexes]
    words = np.frombuffer(b"".join(digests), "<u4")
    return np.asarray((words >> 8) * 2**-24, np.float32)

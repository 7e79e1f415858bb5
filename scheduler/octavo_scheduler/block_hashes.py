"""The hashes under which full KV blocks are found in the prefix cache.

Each hash covers its block's tokens and the hash before it, so equal hashes mean equal prefixes.
"""

from array import array
from hashlib import sha256


def extend_hashes(
    hashes: list[bytes], tokens: "array[int]", num_tokens: int, block_size: int, root: str
) -> list[bytes]:
    """Appends to `hashes` until it covers each full block of the first `num_tokens`. Returns it.

    `root` is from `Params.cache_root`.
    """
    for start in range(len(hashes) * block_size, num_tokens - block_size + 1, block_size):
        parent = hashes[-1] if hashes else sha256(b"salt:" + root.encode()).digest()
        block = tokens[start : start + block_size].tobytes()
        hashes.append(sha256(b"block:" + parent + block).digest())
    return hashes

"""A thinking block's signature. It carries any reasoning that the block does not show.

A model needs its reasoning again after each result of a call, and Octavo stores nothing.
"""

import base64
from contextlib import suppress

_PREFIX = "octavo:"  # never empty, since some clients drop a block that has no signature


def carrying(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """The reasoning in one of our signatures. Empty for another server's signature."""
    with suppress(ValueError):
        if signature.startswith(_PREFIX):
            return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    return ""

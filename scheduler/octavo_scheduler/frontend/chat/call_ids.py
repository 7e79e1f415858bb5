"""The ids of tool calls: nine letters and digits, the only kind that Mistral's templates take."""

import hashlib
import string

_ALPHABET = string.ascii_letters + string.digits
_LENGTH = 9


def derived_from(source: bytes) -> str:
    """An id that depends only on `source`, so that a seeded answer repeats with the same ids."""
    digest = hashlib.sha256(source).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:_LENGTH])


def for_mistral(call_id: str) -> str:
    """Keeps an id of Mistral's form. Replaces any other, such as another server's."""
    if len(call_id) == _LENGTH and call_id.isalnum():
        return call_id
    return derived_from(call_id.encode())

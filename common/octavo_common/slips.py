"""Tells a mistyped key (a slip) from a key of the caller's own, which is safe to ignore."""

import re
from difflib import get_close_matches
from functools import lru_cache

# Under these keys, other APIs put a message's content, so none may be ignored.
OTHER_CONTENT = {"function_call", "parts", "images", "audio"}

_MAX_KEY_LENGTH = 64
_OTHER_WORDS = {"choices", "context", "document"}  # usual in data, and one letter from a name


def letters(key: str) -> str:
    """The key without its case, and without whatever separates its words."""
    return re.sub(r"[\s_-]", "", key.lower())


def meant(key: str, names: tuple[str, ...]) -> str | None:
    """The name that `key` probably misspells, if any. A key such as `role_id` is not a slip."""
    return _meant(key.lower(), names) if len(key) <= _MAX_KEY_LENGTH else None


@lru_cache(maxsize=1024)
def _meant(key: str, names: tuple[str, ...]) -> str | None:
    if key in _OTHER_WORDS or any(key.startswith(f"{name}_") for name in names):
        return None
    typed, by_letters = letters(key), _by_letters(names)
    close = get_close_matches(typed, by_letters, 1, 0.85)
    # In a short name, two swapped letters fail the similarity test, so check for them here.
    swapped = (typed[:i] + typed[i + 1] + typed[i] + typed[i + 2 :] for i in range(len(typed) - 1))
    return next((by_letters[each] for each in (*close, *swapped) if each in by_letters), None)


@lru_cache
def _by_letters(names: tuple[str, ...]) -> dict[str, str]:
    return {letters(name): name for name in names}

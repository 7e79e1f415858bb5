"""Keeps a caller's text from becoming a token that it merely spells, such as <|im_end|>."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

# Placed inside a token's spelling, this stops the tokenizer from matching the token.
# It is random and all digits, so no caller can guess it, and no filter or normaliser changes it.
BREAK = str(10**19 + secrets.randbelow(10**19))


def remove_breaks_in(tokenizer: Tokenizer) -> None:
    """Makes the tokenizer split at each break and drop it, after it has matched added tokens."""
    steps = _steps_of(tokenizer.pre_tokenizer)
    # Split after any step that puts a space before each piece, or the text would gain a space.
    place = max((i for i, step in enumerate(steps, 1) if _adds_space(step)), default=0)
    steps.insert(place, pre_tokenizers.Split(BREAK, "removed"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _steps_of(pre_tokenizer: Any) -> list[Any]:
    if isinstance(pre_tokenizer, pre_tokenizers.Sequence):
        return list(pre_tokenizer)  # type: ignore[call-overload, no-any-return]
    return [] if pre_tokenizer is None else [pre_tokenizer]


def _adds_space(step: Any) -> bool:
    if isinstance(step, pre_tokenizers.Metaspace):
        return bool(step.prepend_scheme == "always")
    return isinstance(step, pre_tokenizers.ByteLevel) and step.add_prefix_space


class Escaper:
    """Breaks every spelling of some tokens. Text that spells none is left as it is."""

    def __init__(self, spellings: Iterable[str]) -> None:
        breakable = sorted(each for each in spellings if len(each) > 1)
        self._pattern = re.compile("|".join(map(re.escape, breakable))) if breakable else None

    def text(self, text: str) -> str:
        pieces = []
        start = 0
        while self._pattern and (match := self._pattern.search(text, start)):
            pieces.append(text[start : match.start() + 1])
            start = match.start() + 1  # spellings may overlap
        return BREAK.join([*pieces, text[start:]])

    def json(self, value: Any) -> Any:
        """A copy of a JSON value, with its strings and its keys escaped."""
        if isinstance(value, dict):
            return {self.text(key): self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

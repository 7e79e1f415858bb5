"""Follows a grammar through its tokens, and says what may come next."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from octavo_common.integers import cdiv
from octavo_scheduler.grammar.messages import (
    BARE_TEXT,
    LARK_OR_GBNF,
    PREFILL,
    SCHEMA,
    TOOL,
    TOOLS,
    Continuation,
    Result,
    TokenizerSpec,
)
from octavo_scheduler.grammar.schemas.bare_text import bare_to_lark
from octavo_scheduler.grammar.schemas.errors import SchemaError
from octavo_scheduler.grammar.schemas.writer import to_lark
from octavo_scheduler.json_values import Json

_MAX_FORCED = 64  # in one continuation, since a grammar may force text without end
# llguidance's own limits refuse an object of 500 optional properties, or many formats in one
# schema. Time bounds the rest.
_LIMITS = LLParserLimits(
    max_items_in_row=5000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
_LARK = re.compile(r"^[ \t]*(%llguidance|\??start[ \t]*:(?!:=))", re.MULTILINE)
_COMPILERS: dict[str, Callable[..., str]] = {SCHEMA: to_lark, BARE_TEXT: bare_to_lark}
_TOO_DEEP = "its references or patterns are nested too deeply"
_PLAIN_WORDS = {
    "NoExtension": "no text can satisfy it",
    "regex parse error:": "a pattern is not valid:",
    "; consider making your grammar left-recursive if it's right-recursive": "",
    "Parser Error: Current row has": "too many alternatives, such as optional properties, at once:",
}


class _RoundTripTokenizer:
    """Tokenizes the text that a grammar forces, in the shape that `TokenizerWrapper` takes.

    The tokenizer's own tokens are used only if they decode to that exact text. They do not if the
    text is normalised or spells a control token, and llguidance would then force a forbidden token.
    """

    bos_token_id = None

    def __init__(self, spec: TokenizerSpec) -> None:
        self.eos_token_id = spec.end_id
        self._usual = LLTokenizer(spec.json, eos_token=spec.end_id, slices=[])
        ids = range(self._usual.vocab_size)
        self._special = spec.control_ids | {*filter(self._usual.is_special_token, ids)}
        self.special_token_ids = sorted(self._special)
        self.tokens = [self._usual.decode_bytes([token]) for token in ids]
        self.wrapped = LLTokenizer(TokenizerWrapper(self), slices=LLTokenizer.json_slices())

    def __call__(self, text: bytes) -> list[int]:
        ids = self._usual.tokenize_bytes(text)
        if self._special.isdisjoint(ids) and self._usual.decode_bytes(ids) == text:
            return ids
        return self.wrapped.greedy_tokenize(text.decode())


class _Mask(NamedTuple):
    bits: bytes
    num_tokens: int
    last_token: int


class MaskMaker:
    """Makes matchers for one tokenizer, and computes their continuations."""

    def __init__(self, spec: TokenizerSpec) -> None:
        assert spec.end_id is not None
        self._tokenizer = _RoundTripTokenizer(spec).wrapped
        self._mask_bytes = 4 * cdiv(spec.vocab_size, 32)
        self._choosable = (1 << spec.vocab_size) - 1 & ~(1 << spec.end_id)
        # Most masks repeat, as within any string. The cache makes equal masks one object, so that
        # pickle writes each only once in a message.
        self._mask_of = lru_cache(64)(self._read_mask)

    def compile(self, text: str) -> LLMatcher | str:
        """A matcher at the grammar's start, or an error. Most errors wait for `continuation`."""
        try:
            whole = json.loads(text)
            matcher = LLMatcher(self._tokenizer, _as_lark(whole), log_level=0, limits=_LIMITS)
        except ValueError as error:
            return _in_plain_words(str(error))
        if PREFILL in whole and not matcher.is_error():
            tokens = self._tokenizer.tokenize_str(whole[PREFILL])
            if matcher.try_consume_tokens(tokens) < len(tokens):
                return "no text that fits begins as the last message does"
        return matcher

    def continuation(self, matcher: LLMatcher) -> Result:
        """What may follow. The matcher moves past the forced tokens.

        A token is forced only if the mask allows no other, so sampling would pick it too.
        """
        forced: list[int] = []
        while True:
            mask = self._mask_of(matcher.compute_bitmask())
            can_end = matcher.is_accepting()
            if matcher.is_error() or not (mask.num_tokens or can_end):
                return _in_plain_words(matcher.get_error() or "NoExtension")
            if can_end or mask.num_tokens > 1 or len(forced) == _MAX_FORCED:
                return Continuation(tuple(forced), mask.bits, can_end)
            forced.append(mask.last_token)
            matcher.consume_token(forced[-1])

    def _read_mask(self, bitmask: bytes) -> _Mask:
        allowed = int.from_bytes(bitmask, "little") & self._choosable
        bits = allowed.to_bytes(self._mask_bytes, "little")
        return _Mask(bits, allowed.bit_count(), allowed.bit_length() - 1)


def _as_lark(whole: Json) -> str:
    """Converts each part that llguidance does not read to Lark. Raises ValueError."""
    for part in (parts := whole["grammars"]):
        tool = part.pop(TOOL, None)
        shared = whole[TOOLS][tool] if tool else {}
        if kind := next((each for each in _COMPILERS if each in part), None):
            try:
                part["lark_grammar"] = _COMPILERS[kind](**shared | part.pop(kind))
            except (SchemaError, RecursionError) as error:
                fault = _TOO_DEEP if isinstance(error, RecursionError) else error
                raise ValueError(f"{tool}: {fault}" if tool else fault) from None
        elif (source := part.pop(LARK_OR_GBNF, None)) is not None:
            try:
                part["lark_grammar"] = source if _LARK.search(source) else gbnf_to_lark(source)
            except Exception as error:  # the converter raises Exception itself
                raise ValueError(f"has no Lark rule `start:`, and is not GBNF: {error}") from None
    return json.dumps({"grammars": parts})


def _in_plain_words(error: str) -> str:
    error = error.replace("NoExtensionBias", "NoExtension").removesuffix("<non-verbose/>")
    for theirs, ours in _PLAIN_WORDS.items():
        error = error.replace(theirs, ours)
    return " ".join(error.split())[:400]

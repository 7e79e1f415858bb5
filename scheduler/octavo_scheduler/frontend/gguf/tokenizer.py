"""Makes a tokenizer and its chat template out of a GGUF file's metadata.

A file has the vocabulary, but only a name for the rules that cut a text into words. transformers'
own converter treats an unknown name as GPT-2's, which silently gives wrong ids.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import TokenizersBackend
from transformers.tokenization_utils_base import generate_merges

from octavo_common.errors import FatalError, check_one_of, first_line
from octavo_scheduler.frontend.gguf.metadata import Metadata

Merges = list[tuple[str, str]]


class _Rules(NamedTuple):
    """How a byte-level BPE tokenizer prepares a text."""

    pattern: str | None = None  # the regex that splits words; None is GPT-2's
    splits_digits: bool = False
    composes: bool = False  # whether it applies NFC
    takes_whole_words: bool = False  # whether a word that is a token skips the merges
    adds_bos: bool = False  # the default, for a file that does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _Rules(
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}",
    takes_whole_words=True,
    adds_bos=True,
)
_QWEN2 = _Rules(rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}", composes=True)
_TEKKEN = _Rules(
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}",
    takes_whole_words=True,
    adds_bos=True,
)
_QWEN35 = _Rules(
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    composes=True,
)
_O200K = _Rules(
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_SPACES}",
    takes_whole_words=True,
)
_RULES = {  # by `tokenizer.ggml.pre`
    "gpt-2": _Rules(),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "smaug-bpe": _LLAMA3._replace(adds_bos=False),
    "dbrx": _Rules(_LLAMA3.pattern),
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": _QWEN35,
    "gpt-4o": _O200K,
    "smollm": _Rules(splits_digits=True),
    "starcoder": _Rules(splits_digits=True),
    "refact": _Rules(splits_digits=True),
    "tekken": _TEKKEN,
}
_SENTENCEPIECE_DECODERS = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
_NAMED_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}


def chat_template(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """The file's template, or all of them by name if it has several."""
    keys = Metadata(metadata, "tokenizer.chat_template")
    named = {
        key.removeprefix(".") or "default": keys.get(key, str)
        for key in keys.values
        if not key or key.startswith(".")
    }
    return named if len(named) > 1 else named.get("default")


def ordinary_pieces(metadata: Mapping[str, Any]) -> dict[int, str]:
    """The vocabulary by id, without the added tokens. It is empty if the file has none."""
    keys = Metadata(metadata, "tokenizer.ggml.")
    typed = zip(keys.get("tokens", list, []), keys.get("token_type", list, []), strict=False)
    return {token: piece for token, (piece, kind) in enumerate(typed) if kind == TokenType.NORMAL}


def build(metadata: Mapping[str, Any]) -> TokenizersBackend:
    keys = Metadata(metadata, "tokenizer.ggml.")
    try:
        return _build(keys, str(chat_template(metadata)))
    except Exception as error:  # tokenizers raises a plain Exception
        raise FatalError(
            f"{first_line(error)}. Name its tokenizer with --tokenizer or OCTAVO_TOKENIZER"
        ) from error


def _build(keys: Metadata, template: str) -> TokenizersBackend:
    check_one_of("kind of tokenizer", kind := keys.get("model", str), ["gemma4", "gpt2", "llama"])
    tokens = keys.array("tokens", str)
    types = keys.array("token_type", int, len(tokens))
    # Unused tokens at the end pad the vocabulary to the embeddings' size.
    count = 1 + max(index for index, each in enumerate(types) if each != TokenType.UNUSED)
    tokens, types = tokens[:count], types[:count]
    named = {}
    for name, key in _NAMED_TOKENS.items():
        if 0 <= (index := keys.get(f"{key}_token_id", int, -1)) < len(tokens):
            named[name] = tokens[index]
    vocab = {token: index for index, token in enumerate(tokens)}
    if kind == "gpt2":
        check_one_of("pre-tokenizer", name := keys.get("pre", str), _RULES)
        tokenizer = _byte_level(vocab, _merges(keys, vocab), _RULES[name])
        adds_bos = _RULES[name].adds_bos
    else:
        merges = _merges(keys, vocab) if kind == "gemma4" else _merges_by_score(keys, vocab)
        tokenizer = _sentencepiece(vocab, merges, named.get("unk_token"))
        if keys.get("add_space_prefix", bool, True):
            _add_space_prefix(tokenizer, is_mistrals="[INST]" in vocab or " [INST]" in template)
        adds_bos = True
    tokenizer.add_tokens(
        [
            AddedToken(token, special=each != TokenType.USER_DEFINED, normalized=False)
            for token, each in zip(tokens, types, strict=True)
            if each in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    before = ["bos_token"] * keys.get("add_bos_token", bool, adds_bos)
    after = ["eos_token"] * keys.get("add_eos_token", bool, False)
    special = [
        {"id": name, "ids": [vocab[named[name]]], "tokens": [named[name]]}
        for name in (*before, *after)
    ]
    tokenizer.post_processor = processors.TemplateProcessing(
        [*before, "$A", *after], special_tokens=special
    )
    return TokenizersBackend(tokenizer_object=tokenizer, **named)  # type: ignore[no-untyped-call]


def _merges(keys: Metadata, vocab: dict[str, int]) -> Merges:
    pairs = [merge.partition(" ")[::2] for merge in keys.array("merges", str)]
    for left, right in pairs:
        if left + right not in vocab:  # tokenizers may panic on it
            raise FatalError(f"its merge {f'{left} {right}'!r} makes no token")
    return pairs


def _merges_by_score(keys: Metadata, vocab: dict[str, int]) -> Merges:
    """A SentencePiece vocabulary has no merges, but its scores rank them."""
    columns = keys.array("tokens", str), keys.array("scores", float), keys.array("token_type", int)
    rows = zip(*columns, strict=False)
    normal = {token: score for token, score, kind in rows if kind == TokenType.NORMAL}
    merges: Merges = generate_merges(vocab, normal)
    return merges


def _byte_level(vocab: dict[str, int], pairs: Merges, rules: _Rules) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocab, pairs, ignore_merges=rules.takes_whole_words))
    if rules.composes:
        tokenizer.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * rules.splits_digits
    if rules.pattern:
        steps.append(pre_tokenizers.Split(Regex(rules.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rules.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocab: dict[str, int], merges: Merges, unknown: str | None) -> Tokenizer:
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    tokenizer.decoder = decoders.Sequence(_SENTENCEPIECE_DECODERS)
    return tokenizer


def _add_space_prefix(tokenizer: Tokenizer, is_mistrals: bool) -> None:
    """A file does not say where the space goes, and tokenizer.json files have two ways.

    Llama 2's, like llama.cpp, puts a space at the start and after each added token. Mistral's puts
    one only at a start that has none, since Mistral's templates write the other spaces.
    """
    if is_mistrals:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Prepend("▁")
    tokenizer.decoder = decoders.Sequence([*_SENTENCEPIECE_DECODERS, decoders.Strip(" ", 1)])

"""Turns bad words, suppressed tokens and `thinking_token_budget` into rules on token ids."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace

from octavo_common.protos.generation_pb2 import GenerateRequest
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.chat.formats import Syntax
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.text import markers
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.frontend.validation.prompt import Prompt
from octavo_scheduler.params import Params
from octavo_scheduler.token_rules import EVERY_TOKEN, ReasoningBudget, TokenRules, token_set

MAX_BAD_WORDS = 512
MAX_BAD_WORD_LENGTH = 256
MAX_BAD_WORD_TOKENS = 4096  # in all the words, with and without their spaces

_NO_LIMIT = -1
_BAD_WORDS = "sampling.bad_words"


def may_have_rules(message: GenerateRequest, model: ServedModel) -> bool:
    defaults = model.generation
    return message.HasField("thinking_token_budget") or any(
        (
            message.sampling.bad_words,
            defaults.suppress_tokens,
            defaults.begin_suppress_tokens,
            defaults.bad_words_ids,
        )
    )


def with_rules(
    params: Params, message: GenerateRequest, prompt: Prompt, model: ServedModel
) -> Params:
    """The settings with any rules that apply. It tokenizes: keep it off the event loop."""
    budget = _budget(message, prompt, model)
    if params.beam:  # a beam search ignores all sampling values, even the model's defaults
        if budget:
            raise invalid("thinking_token_budget", "cannot be enforced in a beam search")
        return params
    size = model.spec.vocab_size
    defaults = model.generation
    words = {
        *_tokenized(message.sampling.bad_words, model),
        *((token,) for token in defaults.suppress_tokens),
        # As in transformers, the model's list cannot keep an answer from ending.
        *(set(defaults.bad_words_ids) - {(token,) for token in model.eos_token_ids}),
    }
    reasoning = prompt.syntax.reasoning if prompt.syntax else None
    # A budget covers one span of reasoning, so under a budget no second span may begin.
    if budget and reasoning and reasoning.reopening:
        words.add(tuple(model.tokenizer.encode(reasoning.reopening, add_special_tokens=False)))
    banned_after: dict[tuple[int, ...], list[int]] = {}
    for word in sorted(word for word in words if max(word) < size):
        # Skip a long word whose last token is banned anyway.
        if len(word) == 1 or word[-1:] not in words:
            banned_after.setdefault(word[:-1], []).append(word[-1])
    rules = TokenRules(
        vocab_size=size,
        banned=token_set(banned_after.pop((), ())),
        banned_first=token_set([each for each in defaults.begin_suppress_tokens if each < size]),
        banned_after=banned_after,
        budget=budget,
    )
    if rules == TokenRules(size):
        return params
    # The rules take over `allowed_token_ids`, so that one mask decides, and is never empty.
    allowed = token_set(array("i", params.sampling.allowed_token_ids)) or EVERY_TOKEN
    if not allowed & ~rules.banned:
        raise invalid("sampling.allowed_token_ids", "are all bad words or suppressed tokens")
    sampling = replace(params.sampling, allowed_token_ids=b"")
    return replace(params, sampling=sampling, rules=replace(rules, allowed=allowed))


def _tokenized(bad_words: Sequence[str], model: ServedModel) -> Iterable[tuple[int, ...]]:
    """Each word's tokens at the start of a text, and after a space."""
    checks.at_most(_BAD_WORDS, bad_words, MAX_BAD_WORDS, "words")
    words: set[tuple[int, ...]] = set()
    for word in bad_words:
        checks.at_most(_BAD_WORDS, word, MAX_BAD_WORD_LENGTH, "characters in a word")
        text = model.prompt_escaper.text(word.lstrip())
        forms = [
            model.tokenizer.encode(each + text, add_special_tokens=False) for each in ("", " ")
        ]
        if not all(forms):
            raise invalid(_BAD_WORDS, "holds an empty word")
        words.update(map(tuple, forms))
    if (count := sum(map(len, words))) > MAX_BAD_WORD_TOKENS:
        raise invalid(_BAD_WORDS, f"make {count} tokens, and the limit is {MAX_BAD_WORD_TOKENS}")
    return words


def _budget(message: GenerateRequest, prompt: Prompt, model: ServedModel) -> ReasoningBudget | None:
    """None if there is no limit, or if the answer cannot have reasoning."""
    if message.thinking_token_budget < _NO_LIMIT:
        raise invalid("thinking_token_budget", "must be at least 0, or -1")
    if not message.HasField("thinking_token_budget") or message.thinking_token_budget == _NO_LIMIT:
        return None
    syntax = prompt.syntax if prompt.chat else _syntax_of_raw_prompt(message, prompt, model)
    if not (syntax and (reasoning := syntax.reasoning)):
        return None
    vocabulary = model.tokenizer.vocabulary
    start, end = markers.tables(reasoning.start, reasoning.end, vocabulary, model.spec.vocab_size)
    opening = None if syntax.starts_in_reasoning else start
    return ReasoningBudget(message.thinking_token_budget, opening, end)


def _syntax_of_raw_prompt(
    message: GenerateRequest, prompt: Prompt, model: ServedModel
) -> Syntax | None:
    """For a prompt that the caller has templated. None if a constraint rules out reasoning."""
    template = model.chat_templates.own
    reasoning = template and template.dialect.reasoning
    if not (template and reasoning) or message.HasField("constraint"):
        return None
    text = model.tokenizer.vocabulary.text_of(prompt.ids)
    is_open = text.rfind(reasoning.start) > text.rfind(reasoning.end)
    return Syntax(template.marker_ids, reasoning, starts_in_reasoning=is_open)

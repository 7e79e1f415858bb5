"""The choices that follow one grammar."""

from collections.abc import Callable
from dataclasses import dataclass, field

from llguidance import LLMatcher

from octavo_scheduler.grammar.masks import MaskMaker
from octavo_scheduler.grammar.messages import MISFIT, ChoiceKey, Result

Compile = Callable[[], LLMatcher]  # gives a new matcher, past the grammar's first forced tokens


@dataclass
class _Choice:
    origin: LLMatcher  # the matcher that was copied
    matcher: LLMatcher
    tokens: list[int] = field(default_factory=list)  # sampled and forced


class Choices:
    """Keeps a matcher for each choice, so that no choice's result depends on another's.

    Copies of a matcher share its lexer, and so share its cached work. But they also share its
    limits, and its first error fails every copy. So a choice fails only if it also fails with a
    lexer that no other has used.
    """

    def __init__(self, maker: MaskMaker, start: LLMatcher, compile_again: Compile) -> None:
        self._maker = maker
        self._start: LLMatcher | None = start  # None once its lexer is known to have failed
        self._compile_again = compile_again
        self._choices: dict[ChoiceKey, _Choice] = {}

    def advance(self, key: ChoiceKey, run: list[int]) -> Result:
        """What may follow the run of tokens. An unknown choice starts afresh."""
        choice = self._choices.get(key)
        tokens = choice.tokens if choice else []
        while True:
            is_alone = not (choice or self._start)
            choice = self._choices[key] = choice or self._replay(tokens)
            matcher = choice.matcher
            # A resumed run is the caller's. Check it first, or it could fail the shared lexer.
            if not tokens and matcher.validate_tokens(run) < len(run) and not matcher.is_error():
                return MISFIT
            matcher.consume_tokens(run)
            result = self._maker.continuation(matcher)
            if not isinstance(result, str):
                tokens += [*run, *result.forced]
                return result
            if choice.origin is self._start:
                self._start = None
            if is_alone:
                return result
            choice = None

    def release(self, key: ChoiceKey) -> None:
        self._choices.pop(key, None)

    def _replay(self, tokens: list[int]) -> _Choice:
        start = self._start = self._start or self._compile_again()
        matcher = start.deep_copy()
        if tokens:
            matcher.consume_tokens(tokens)
        return _Choice(start, matcher, tokens)

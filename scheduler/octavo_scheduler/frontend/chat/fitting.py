"""Fits conversations to a template, so that nothing which a caller sent is lost.

At start, sample conversations show which adaptations the template needs. Each real conversation
is then traced, and is adapted only if the template would otherwise lose part of it.
"""

from collections.abc import Callable, Collection, Set
from itertools import islice

from octavo_scheduler.errors import RequestError, invalid
from octavo_scheduler.frontend.calls.format import CallFormat
from octavo_scheduler.frontend.chat import adaptations, samples
from octavo_scheduler.frontend.chat.adaptations import Adaptation, Draft
from octavo_scheduler.frontend.chat.switches import Switches
from octavo_scheduler.frontend.chat.trace import Trace

Render = Callable[[Draft], str]  # may raise RequestError

# Fitting tries to drop these first, so that a milder adaptation is kept where either would do.
_DRASTIC = [
    adaptations.content_as_parts,
    adaptations.results_as_user_messages,
    adaptations.calls_as_text,
    adaptations.describe_tools,
    adaptations.system_into_first_user_message,
    adaptations.system_into_last_user_message,
    adaptations.later_system_messages_as_user,
    adaptations.alternate_around_calls,
]
# These give up the model's own syntax for tools, so every way to split a message is tried first.
_AS_PROSE = {adaptations.results_as_user_messages, adaptations.calls_as_text}
_SPLITS: list[set[Adaptation]] = [
    set(),
    {adaptations.text_apart_from_calls},
    {adaptations.one_call_a_message},
    {adaptations.text_apart_from_calls, adaptations.one_call_a_message},
]
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_MOST_REMEMBERED = 512
_LONGEST_REMEMBERED = 4096  # characters that describe a shape


class Fitter:
    """One template's adaptations. Those that are `required` apply to every conversation."""

    def __init__(
        self,
        render: Render,
        calls: CallFormat,
        required: Collection[Adaptation],
        switches: Switches,
    ) -> None:
        self._switches = switches
        self._render = render
        traces = [Trace(Draft.first(chat, calls), switches) for chat in samples.CONVERSATIONS]

        def kept(chosen: set[Adaptation]) -> set[Trace]:
            return {trace for trace in traces if not self._fault(trace, chosen)}

        every = set(adaptations.ALL) - adaptations.PARTICULAR | set(required)
        every = max(every - {adaptations.content_as_parts}, every, key=lambda each: len(kept(each)))
        self.needed = every
        most = kept(every)
        # The drastic ones are tried twice, since dropping another may make them needless.
        for each in [*dict.fromkeys([*_DRASTIC, *adaptations.ALL]), *_DRASTIC]:
            fewer = self.needed - {each}
            if fewer == self.needed or each in required:
                continue
            if not any(self._fault(trace, fewer) for trace in most):
                self.needed = fewer
        mild = self.needed - set(_DRASTIC) | set(required)
        native = self.needed - _AS_PROSE | set(required)
        attempts = [
            set(required),
            *(base | splits for base in (mild, native) for splits in _SPLITS),
            self.needed,
            self.needed | {adaptations.describe_tools},
            every,
        ]
        self._attempts = list(dict.fromkeys(map(frozenset, attempts)))
        self._remembered: dict[str, Set[Adaptation]] = {}  # by the conversation's shape

    def prompt(self, draft: Draft) -> str:
        """Raises if no adaptation lets the template show all of the conversation, in order."""
        trace = Trace(draft, self._switches)
        if (chosen := self._remembered.get(shape := trace.shape())) is None:
            if (chosen := self._choose(trace)) is None:
                return self._untraceable(draft)
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            if len(shape) <= _LONGEST_REMEMBERED:
                self._remembered[shape] = chosen
        return self._render(_adapted(draft, chosen))

    def _choose(self, trace: Trace) -> Set[Adaptation] | None:
        """The adaptations that keep the whole trace. None if the template refuses every form."""
        faults = []
        for attempt in self._attempts:
            if not (fault := self._fault(trace, attempt)):
                return attempt
            faults.append(fault)
        if losses := [fault for fault in faults if isinstance(fault, str)]:
            raise invalid("chat.messages", f"the chat template would {losses[-1]}")
        return None

    def _untraceable(self, draft: Draft) -> str:
        """Renders the real conversation, after the template has refused its trace.

        That usually fails too, with a reason. But a template may need words that tracers lack.
        """
        try:
            prompt = self._render(_adapted(draft, self.needed))
        except RequestError as refusal:
            odd = (
                f"message {i} has the role {m['role'][:100]!r}"
                for i, m in draft.numbered()
                if m["role"] not in _USUAL_ROLES
            )
            raise invalid(refusal.field, "; ".join([refusal.message, *islice(odd, 1)])) from None
        for index, message in draft.numbered():
            if message["content"].strip() not in prompt:
                raise invalid("chat.messages", f"the chat template would drop message {index}")
        return prompt

    def _fault(self, trace: Trace, chosen: Set[Adaptation]) -> str | RequestError:
        try:
            return trace.fault_in(self._render(_adapted(trace.draft, chosen)))
        except RequestError as refusal:
            return refusal


def _adapted(draft: Draft, chosen: Set[Adaptation]) -> Draft:
    for adaptation in adaptations.ALL:
        if adaptation in chosen:
            draft = adaptation(draft)
    return draft

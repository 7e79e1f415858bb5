"""What a template reveals about its model: how the model writes calls and reasoning."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.calls import catalog
from octavo_scheduler.frontend.calls.format import CallFormat
from octavo_scheduler.frontend.chat import adaptations, samples
from octavo_scheduler.frontend.chat.adaptations import Adaptation, Draft
from octavo_scheduler.frontend.chat.conversation import thinking_switches
from octavo_scheduler.frontend.chat.fitting import Render
from octavo_scheduler.frontend.chat.formats import (
    EFFORTS,
    HARMONY,
    REASONING_FORMATS,
    ReasoningFormat,
)

_FOR_NO_TOOLS = {
    adaptations.describe_tools,
    adaptations.calls_as_text,
    adaptations.results_as_user_messages,
}


@dataclass(frozen=True)
class Dialect:
    """A model's formats, as its template and the server's options give them."""

    calls: CallFormat
    required: frozenset[Adaptation]  # applied to every conversation
    reasoning: ReasoningFormat | None
    efforts: dict[str, str]  # for each reasoning_effort, the nearest that the template takes

    @property
    def knows_tools(self) -> bool:
        """Whether the template itself shows tools, so that the model has learned their calls."""
        return adaptations.describe_tools not in self.required

    @classmethod
    def of(cls, render: Render, known: Iterable[str], config: SchedulerConfig) -> Self:
        """`known` holds the template's source, and the markers that are tokens."""

        def probe(shape: str, *adapted: Adaptation, **variables: object) -> str:
            draft = Draft.first(samples.conversation(shape, **variables), catalog.OWN_FORMAT)
            for adaptation in adapted:
                draft = adaptation(draft)
            with suppress(RequestError):
                return render(draft)
            return ""

        required: set[Adaptation] = set()
        if samples.DESCRIPTION not in (prompt := probe("UC+")):
            required = {adaptations.tools_as_a_field_of_the_system_message}
            prompt = probe("UC+", *required)
        calls, required = _find_calls(prompt, required, config.tool_call_parser)

        def has_switch(shape: str) -> bool:
            return probe(shape, **thinking_switches(True)) != probe(
                shape, **thinking_switches(False)
            )

        if has_switch("U") and probe("SU") and not has_switch("SU"):
            required.add(adaptations.system_into_first_user_message_to_reason)
        if probe("U+") and not probe("U-"):
            required.add(adaptations.complete_tools)
        if samples.KEY in probe("U+") and samples.KEY not in probe("U*"):
            required.add(adaptations.simplify_tools)
        as_thinking = adaptations.reasoning_as_thinking
        if samples.THOUGHT not in probe("UR+"):
            if samples.THOUGHT in probe("UR+", as_thinking):
                required.add(as_thinking)
        elif samples.THOUGHT not in probe("UR+", adaptations.text_apart_from_calls):
            required.add(adaptations.reasoning_beside_calls)
        reasoning = _find_reasoning("\n".join(known), config.reasoning_parser)
        possible = reasoning.efforts if reasoning else EFFORTS
        taken = [each for each in possible if probe("U", reasoning_effort=each)]
        efforts = {each: _nearest(each, taken) for each in EFFORTS if taken}
        return cls(calls, frozenset(required), reasoning, efforts)


def _find_calls(
    prompt: str, required: set[Adaptation], name: str
) -> tuple[CallFormat, set[Adaptation]]:
    """The format, and the adaptations that tools need. `prompt` has a tool, a call and a result."""
    name = catalog.ALIASES.get(name, name)
    candidates = [each for each in catalog.FORMATS if name in ("auto", each.name)]
    if samples.DESCRIPTION in prompt:
        for each in candidates:
            if each.is_used_in(prompt, samples.NAME, samples.KEY):
                return each, required
        for each in candidates:
            if name != "auto" or (each.sign and each.sign in prompt):
                writes_calls = samples.VALUE in prompt
                return each, required if writes_calls else required | {adaptations.calls_as_text}
    return catalog.OWN_FORMAT if name == "auto" else candidates[0], set(_FOR_NO_TOOLS)


def _find_reasoning(known: str, name: str) -> ReasoningFormat | None:
    if name != "auto":
        return REASONING_FORMATS.get(name)
    for each in REASONING_FORMATS.values():
        signs = each.markers if each is HARMONY else {each.end, each.answer_start + each.answer_end}
        if all(sign in known for sign in signs):
            return each
    return None


def _nearest(effort: str, taken: list[str]) -> str:
    """An effort that asks for some reasoning never becomes "none". A tie goes to the greater."""
    own = [each for each in taken if effort == "none" or each != "none"] or taken
    return min(reversed(own), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))

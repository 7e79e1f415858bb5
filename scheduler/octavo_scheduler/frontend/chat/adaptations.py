"""Ways to rewrite a conversation for a template that would drop, refuse or reorder a part of it.

Each adaptation keeps every message's text, and leaves unrelated conversations unchanged.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from octavo_scheduler.frontend.calls.format import CallFormat
from octavo_scheduler.frontend.chat import described_tools, simple_schemas
from octavo_scheduler.frontend.chat.conversation import (
    DEFAULT_SYSTEM,
    Conversation,
    paragraphs,
    with_system_text,
)
from octavo_scheduler.json_values import Json

_FILLER = "..."  # the text of a turn added for a template, since some refuse an empty turn


@dataclass(frozen=True)
class Draft:
    """The messages and the tools that the template is to get."""

    messages: list[Json]
    tools: list[Json]
    chat: Conversation
    calls: CallFormat

    @staticmethod
    def first(chat: Conversation, calls: CallFormat) -> "Draft":
        return Draft(chat.messages, [tool.definition for tool in chat.tools], chat, calls)

    def of(self, messages: list[Json]) -> "Draft":
        return replace(self, messages=messages)

    def numbered(self) -> Iterator[tuple[int, Json]]:
        """Each message with the caller's index for it, even if Octavo has prepended a message."""
        return enumerate(self.messages, len(self.chat.messages) - len(self.messages))


Adaptation = Callable[[Draft], Draft]


def drop_empty_messages(draft: Draft) -> Draft:
    """An empty result stays, since it answers a call."""
    continued = draft.messages[-1] if draft.chat.continue_final_message else None
    kept = [
        each
        for each in draft.messages
        if each["content"].strip() or _calls(each) or each["role"] == "tool" or each is continued
    ]
    return draft.of(kept or [_user(_FILLER)])


def results_as_user_messages(draft: Draft) -> Draft:
    """A run of results is one message, together with any user message that follows the run."""
    adapted: list[Json] = []
    names: dict[str, str] = {}  # of the calls so far, by id
    follows_results = False
    for is_result, run in groupby(draft.messages, lambda message: message["role"] == "tool"):
        messages = list(run)
        if is_result:
            texts = [
                described_tools.result(
                    names.get(each.get("tool_call_id", "")) or each.get("name", "the tool"),
                    each["content"],
                )
                for each in messages
            ]
            request = described_tools.after_results(draft.chat)
            adapted.append(_user(paragraphs([*texts, request])))
        elif follows_results and messages[0]["role"] == "user":
            adapted[-1] = _user(paragraphs([*texts, messages.pop(0)["content"]]))
        if not is_result:
            adapted += messages
            names |= {c["id"]: c["function"]["name"] for each in messages for c in _calls(each)}
        follows_results = is_result
    return draft.of(adapted)


def calls_as_text(draft: Draft) -> Draft:
    """Writes past calls into the message's text, in the model's own format."""

    def adapted(message: Json) -> Json:
        calls = [(c["function"]["name"], c["function"]["arguments"]) for c in _calls(message)]
        text = "\n".join(filter(None, [message["content"], draft.calls.write(calls)]))
        return _without(message, "tool_calls") | {"content": text}

    return draft.of([adapted(each) if _calls(each) else each for each in draft.messages])


def one_call_a_message(draft: Draft) -> Draft:
    """Splits parallel calls, so that each call comes just before its own result."""
    adapted: list[Json] = []
    waiting: dict[str, list[Json]] = {}  # the calls that are not yet written, by id
    head: Json = {}  # the text and the reasoning that go with the first waiting call

    def add(calls: list[Json]) -> None:
        for call in calls:
            adapted.append({"role": "assistant", "content": ""} | head | {"tool_calls": [call]})
            head.clear()

    for message in [*draft.messages, {"role": ""}]:
        if message["role"] == "tool":
            own = waiting.get(message.get("tool_call_id", ""))
            add([own.pop(0)] if own else [])
        if message["role"] != "tool" or head:
            add([call for calls in waiting.values() for call in calls])
            waiting.clear()
        if len(_calls(message)) > 1:
            head |= message
            for call in _calls(message):
                waiting.setdefault(call["id"], []).append(call)
        elif message["role"]:
            adapted.append(message)
    return draft.of(adapted)


def text_apart_from_calls(draft: Draft) -> Draft:
    adapted = []
    for message in draft.messages:
        if _calls(message) and message["content"].strip():
            adapted.append(_without(message, "tool_calls"))
            message = {"role": message["role"], "content": "", "tool_calls": _calls(message)}
        adapted.append(message)
    return draft.of(adapted)


def reasoning_beside_calls(draft: Draft) -> Draft:
    """Gives a call the reasoning of the assistant's messages that lead up to the call.

    Gemma 4's older templates show no reasoning in a message without calls.
    """
    adapted = []
    waiting: list[str | None] = []
    for message in draft.messages:
        waiting.append(message.get("reasoning_content"))
        if _calls(message) and any(waiting):
            message = message | {"reasoning_content": paragraphs(waiting)}
        if _calls(message) or message["role"] != "assistant":
            waiting.clear()
        adapted.append(message)
    return draft.of(adapted)


def join_first_system_messages(draft: Draft) -> Draft:
    system, rest = _split_system(draft.messages)
    return draft.of([*_join_repeats(system), *rest])


def later_system_messages_as_user(draft: Draft) -> Draft:
    """The messages keep their places, so that the prompt before them stays cached."""
    system, rest = _split_system(draft.messages)
    return draft.of(
        [*system, *(m | {"role": "user"} if m["role"] == "system" else m for m in rest)]
    )


def describe_tools(draft: Draft) -> Draft:
    if not draft.tools:
        return draft
    text = described_tools.instructions(draft.chat, draft.tools, draft.calls)
    return replace(draft, messages=with_system_text(draft.messages, text), tools=[])


def complete_tools(draft: Draft) -> Draft:
    """Some templates fail on a tool that has no description or no parameters."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [
        each | {"function": own | {name: value for name, value in empty.items() if name not in own}}
        for each in draft.tools
        if (own := each["function"])
    ]
    return replace(draft, tools=tools)


def simplify_tools(draft: Draft) -> Draft:
    """Some templates rewrite a tool's schema, and follow no `$ref`."""
    tools = [
        each | {"function": own | {"parameters": simple_schemas.simplified(own["parameters"])}}
        if "parameters" in (own := each["function"])
        else each
        for each in draft.tools
    ]
    return replace(draft, tools=tools)


def reasoning_as_thinking(draft: Draft) -> Draft:
    """gpt-oss's template has this name for reasoning, and shows none from before the last answer.

    Beside a call the template takes either reasoning or text, so there the two are joined.
    """
    adapted = []
    is_answered = False
    for each in reversed(draft.messages):
        is_answered |= each["role"] == "assistant" and not _calls(each)
        if _calls(each) and not is_answered:
            thinking = paragraphs([each.get("reasoning_content"), each["content"]])
            each = _without(each, "reasoning_content") | {"thinking": thinking, "content": ""}
        adapted.append(each)
    return draft.of(adapted[::-1])


def tools_as_a_field_of_the_system_message(draft: Draft) -> Draft:
    """Phi-4-mini's template expects the tools there."""
    if not draft.tools:
        return draft
    first, *rest = draft.messages
    if first["role"] != "system":
        first, rest = {"role": "system", "content": DEFAULT_SYSTEM}, draft.messages
    tools = json.dumps([tool["function"] for tool in draft.tools], ensure_ascii=False)
    return replace(draft, messages=[first | {"tools": tools}, *rest], tools=[])


def system_into_last_user_message(draft: Draft) -> Draft:
    """Mistral's older templates do this themselves, but only if the user's message is the last."""
    system, rest = _split_system(draft.messages)
    users = [index for index, each in enumerate(rest) if each["role"] == "user"]
    if not (system and users) or users[-1] == len(rest) - 1:
        return draft
    rest[users[-1]] = _user(paragraphs(m["content"] for m in (*system, rest[users[-1]])))
    return draft.of(rest)


def system_into_first_user_message(draft: Draft) -> Draft:
    system, rest = _split_system(draft.messages)
    if not system:
        return draft
    if rest and rest[0]["role"] == "user":
        system.append(rest.pop(0))
    return draft.of([_user(paragraphs(each["content"] for each in system)), *rest])


def system_into_first_user_message_to_reason(draft: Draft) -> Draft:
    """Granite's template asks for reasoning only when the chat has no system message."""
    reasons = draft.chat.variables.get("thinking") and not draft.tools
    return system_into_first_user_message(draft) if reasons else draft


def join_repeated_roles(draft: Draft) -> Draft:
    system, rest = _split_system(draft.messages)
    return draft.of([*system, *_join_repeats(rest)])


def start_with_a_user_message(draft: Draft) -> Draft:
    system, rest = _split_system(draft.messages)
    return (
        draft if rest and rest[0]["role"] == "user" else draft.of([*system, _user(_FILLER), *rest])
    )


def alternate_around_calls(draft: Draft) -> Draft:
    """Adds filler turns, for a template that checks alternation without counting tool turns."""
    adapted = []
    expected, other = "user", "assistant"
    for message in join_repeated_roles(draft).messages:
        if message["role"] == other and not _calls(message):
            adapted.append({"role": expected, "content": _FILLER})
        elif message["role"] == expected and not _calls(message):
            expected, other = other, expected
        adapted.append(message)
    return draft.of(adapted)


def content_as_parts(draft: Draft) -> Draft:
    """Templates for vision models expect content as a list of parts."""
    parts = (m | {"content": [{"type": "text", "text": m["content"]}]} for m in draft.messages)
    return draft.of(list(parts))


# These are used only if a template is detected to need them.
PARTICULAR = {
    simplify_tools,
    complete_tools,
    reasoning_as_thinking,
    reasoning_beside_calls,
    tools_as_a_field_of_the_system_message,
    system_into_first_user_message_to_reason,
}
# In the order in which they are applied.
ALL: list[Adaptation] = [
    drop_empty_messages,
    results_as_user_messages,
    calls_as_text,
    one_call_a_message,
    reasoning_as_thinking,
    text_apart_from_calls,
    reasoning_beside_calls,
    join_first_system_messages,
    later_system_messages_as_user,
    tools_as_a_field_of_the_system_message,
    describe_tools,
    complete_tools,
    simplify_tools,
    system_into_first_user_message,
    system_into_first_user_message_to_reason,
    system_into_last_user_message,
    join_repeated_roles,
    start_with_a_user_message,
    alternate_around_calls,
    content_as_parts,
]


def _calls(message: Json) -> list[Json]:
    return list(message.get("tool_calls", ()))


def _user(content: str) -> Json:
    return {"role": "user", "content": content}


def _without(message: Json, field: str) -> Json:
    return {name: value for name, value in message.items() if name != field}


def _split_system(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """The system messages at the start, and all the rest."""
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    return system, messages[len(system) :]


def _join_repeats(messages: list[Json]) -> list[Json]:
    """Joins consecutive messages of one role, except results and messages with calls."""
    joined = []
    for role, run in groupby(messages, lambda m: m["role"] if not _calls(m) else "tool"):
        first, *others = run
        if role == "tool":
            joined += [first, *others]
        else:
            joined.append(first | {"content": paragraphs(m["content"] for m in (first, *others))})
    return joined

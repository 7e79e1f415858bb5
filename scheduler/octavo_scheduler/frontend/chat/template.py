"""Renders a conversation, and says how the answer to it will be marked up."""

from contextlib import suppress
from typing import Any

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import RequestError, invalid
from octavo_scheduler.frontend.chat import call_ids, described_tools, formats
from octavo_scheduler.frontend.chat.conversation import Conversation, Json
from octavo_scheduler.frontend.chat.formats import CallFormat, ReasoningFormat, Syntax
from octavo_scheduler.frontend.text.escaping import Escaper
from octavo_scheduler.frontend.text.tokenizer import Tokenizer

# A chat that shows what a template does with a system message, a tool, and a past call.
_USER = {"role": "user", "content": "Hello"}
_SYSTEM = {"role": "system", "content": "probe_system"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}}
_FUNCTION = {"name": "probe", "description": "probe_description", "parameters": _SCHEMA}
_CALL = {
    "id": "a23456789",
    "type": "function",
    "function": {"name": "probe", "arguments": {"x": "probe_argument"}},
}
_CALL_AND_RESULT = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "1", "tool_call_id": _CALL["id"]},
]


class ChatTemplate:
    """The model's chat template, and what it shows of the model's tool calls and reasoning."""

    def __init__(self, tokenizer: Tokenizer, config: SchedulerConfig, never_spelled: set[str]):
        """`never_spelled` are tokens that a message may not spell, even if it is trusted."""
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        added = vocabulary.added_ids
        self.marker_ids = {marker: added[marker] for marker in formats.MARKERS if marker in added}
        self._has_system_role = "probe_system" in self._probe([_SYSTEM, _USER])
        self.reasoning = self._find_reasoning(config.reasoning_parser)
        self.calls, self.knows_tools = self._find_calls(config.tool_call_parser)

        in_template = {each for each in added if each.strip() and each in tokenizer.template_source}
        control = {*vocabulary.special_ids, *self.marker_ids, *in_template}
        if config.trust_chat_control_tokens:
            control = set()
        self._escaper = Escaper(control | never_spelled)
        # Templates look for reasoning in the assistant's own words, and callers prefill it there.
        own = {each for f in formats.REASONING_FORMATS.values() for each in (f.start, f.end)}
        self._assistant_escaper = Escaper(control - own | never_spelled)

    def render(self, chat: Conversation) -> str:
        """The prompt, with the caller's text escaped."""
        if reserved := sorted(self._tokenizer.reserved_variables & chat.variables.keys()):
            raise invalid("chat.template_kwargs", f"the name {reserved[0]} is reserved")
        if chat.documents and "documents" not in self._tokenizer.template_source:
            raise invalid("chat.documents_json", "the chat template would ignore them")
        escaped = self._escaper.json
        messages = list(map(self._escaped_message, chat.messages))
        tools = [escaped(tool.definition) for tool in chat.tools]
        if not self.knows_tools and (tools or any("tool_calls" in each for each in messages)):
            messages = described_tools.as_plain_messages(
                messages, tools, self.calls, self._has_system_role
            )
            tools = []
        return self._tokenizer.render(
            messages,
            tools=tools or None,
            documents=escaped(chat.documents),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            **{name: escaped(value) for name, value in chat.variables.items()},
        )

    def syntax(self, chat: Conversation, prompt: str, is_constrained: bool) -> Syntax | None:
        """What to look for in the answer to that prompt, if anything."""
        reasoning = self.reasoning
        is_open = False
        if reasoning:
            begun = chat.messages[-1]["content"].strip() if chat.continue_final_message else ""
            is_open = prompt.rstrip().endswith(reasoning.start) or (
                prompt.rfind(reasoning.start) > prompt.rfind(reasoning.end)
                and (begun.startswith(reasoning.start) and reasoning.end not in begun)
            )
            if not is_open and (begun or prompt.rstrip().endswith(reasoning.end)):
                reasoning = None
        if not (reasoning or chat.callable_tools):
            return None
        return Syntax(
            marker_ids=self.marker_ids,
            reasoning=reasoning,
            starts_in_reasoning=is_open,
            calls=self.calls if chat.callable_tools else None,
            tool_names=frozenset(tool.name for tool in chat.callable_tools),
            must_call=chat.must_call,
            is_format_foreign=not self.knows_tools,
            may_call_after_text=bool(self.calls.start) and not is_constrained,
        )

    def _escaped_message(self, message: Json) -> Json:
        escaped: Json = self._escaper.json(message)
        if message["role"] == "assistant":
            escaped["content"] = self._assistant_escaper.text(message["content"])
        if self.calls.name == "mistral":
            for call in escaped.get("tool_calls", ()):
                call["id"] = call_ids.for_mistral(call["id"])
            if "tool_call_id" in escaped:
                escaped["tool_call_id"] = call_ids.for_mistral(escaped["tool_call_id"])
        return escaped

    def _find_reasoning(self, name: str) -> ReasoningFormat | None:
        if name != "auto":
            return formats.REASONING_FORMATS.get(name)
        for each in formats.REASONING_FORMATS.values():
            if each.end in self._tokenizer.template_source or each.end in self.marker_ids:
                return each
        return None

    def _find_calls(self, name: str) -> tuple[CallFormat, bool]:
        """The format of calls, and whether the template itself writes tools and calls in it."""
        tools = [{"type": "function", "function": _FUNCTION}]
        text = self._probe([_USER, *_CALL_AND_RESULT], tools=tools)
        has_tools = "probe_description" in text and "probe_argument" in text
        candidates = [each for each in formats.CALL_FORMATS if name in ("auto", each.name)]
        for each in candidates:
            if has_tools and each.is_used_in(text, "probe"):
                return each, True
        return (formats.OWN_FORMAT, False) if name == "auto" else (candidates[0], has_tools)

    def _probe(self, messages: list[Any], **arguments: Any) -> str:
        with suppress(RequestError):
            return self._tokenizer.render(messages, add_generation_prompt=True, **arguments)
        return ""

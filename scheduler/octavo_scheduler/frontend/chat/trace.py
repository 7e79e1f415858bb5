"""Finds what a template would lose of a conversation, by rendering one of the same shape.

The real prompt cannot show that: a template may trim or quote a text, and a short text is found
anywhere. In the traced conversation, each text is a word that occurs nowhere else.
"""

import re
from dataclasses import replace
from itertools import count
from typing import Any

from octavo_scheduler.frontend.chat import samples
from octavo_scheduler.frontend.chat.adaptations import Draft
from octavo_scheduler.frontend.chat.switches import Switches
from octavo_scheduler.json_values import Json

_TRACER = re.compile(r"tracer\d+x")


class Trace:
    """A conversation of the same shape as a real one, with a tracer for each text."""

    def __init__(self, real: Draft, switches: Switches) -> None:
        self._switches = switches
        self._numbers = count()
        self._sources: dict[str, str] = {}  # what each tracer stands for
        # Each turn's tracers; its results may come in any order.
        self._ordered: list[list[str]] = []
        self._ids: dict[str, str] = {}
        messages = []
        is_first_system = True
        previous = ""
        for index, message in real.numbered():
            role = message["role"]
            is_first_system &= role == "system"
            messages.append(
                own := self._message(message, f"message {index}, of the role {role[:100]!r}")
            )
            if not (is_first_system or role == previous == "tool"):
                self._ordered.append([])
            if own["content"] and not is_first_system:  # some templates rightly move that one
                self._ordered[-1] += _TRACER.findall(own["content"])
            previous = role
        tools = []
        if real.tools:
            function = samples.TOOL.definition["function"] | {"description": self._new("the tools")}
            tools.append({"type": "function", "function": function})
        documents = [self._document(*each) for each in enumerate(real.chat.documents or ())]
        chat = replace(real.chat, documents=documents or None)
        self.draft = Draft(messages, tools, chat, real.calls)

    def shape(self) -> str:
        """A cache key: all that can affect how the template treats this trace."""
        chat = self.draft.chat
        ending = chat.add_generation_prompt, chat.continue_final_message
        return repr((self.draft.messages, bool(chat.tools), chat.documents, chat.variables, ending))

    def fault_in(self, prompt: str) -> str:
        """What the template has done wrong, or "" if nothing."""
        places = {match[0]: match.start() for match in _TRACER.finditer(prompt)}
        for tracer, source in self._sources.items():
            if tracer not in places:
                return f"drop {source}"
        end = -1
        for turn in filter(None, self._ordered):
            if places[first := min(turn, key=places.__getitem__)] < end:
                return f"move {self._sources[first]}"
            end = max(places[each] for each in turn)
        return ""

    def _message(self, real: Json, source: str) -> Json:
        own = real | {"content": self._new(source) if real["content"].strip() else ""}
        if real["role"] == "system":
            own["content"] += self._switches.found_in(real["content"])
        own |= {name: "Any" for name in ("name", "reasoning_content") if name in real}
        if "tool_call_id" in real:
            own["tool_call_id"] = self._id(real["tool_call_id"])
        if "tool_calls" in real:
            own["tool_calls"] = [self._call(call, source) for call in real["tool_calls"]]
        return own

    def _call(self, real: Json, source: str) -> Json:
        tracer = self._new(f"a call of {source}")
        is_object = isinstance(real["function"]["arguments"], dict)
        arguments = {samples.KEY: tracer} if is_object else tracer
        function = {"name": samples.NAME, "arguments": arguments}
        return real | {"id": self._id(real["id"]), "function": function}

    def _document(self, index: int, real: Any) -> Any:
        """A document's longest string is taken to be its text."""
        texts = (
            {k: v for k, v in real.items() if isinstance(v, str)} if isinstance(real, dict) else {}
        )
        if not any(texts.values()):
            return real
        key = max(texts, key=lambda each: len(texts[each]))
        return real | {key: self._new(f"the field {key[:100]!r} of document {index}")}

    def _id(self, real: str) -> str:
        return self._ids.setdefault(real, f"{len(self._ids):09}") if real else ""

    def _new(self, source: str) -> str:
        tracer = f"tracer{next(self._numbers)}x"
        self._sources[tracer] = source
        return tracer

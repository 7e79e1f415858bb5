"""The formats in which a call is a name, and then arguments that are not quite JSON.

<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
<function_calls>get_weather(city="Oslo", days=2)</function_calls>
"""

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from octavo_scheduler.frontend.calls import literals
from octavo_scheduler.frontend.calls.format import Call, CallFormat, CallPlace
from octavo_scheduler.frontend.calls.lark import Lark
from octavo_scheduler.frontend.calls.reader import Kind, Reader, Reading
from octavo_scheduler.frontend.calls.tool import TOOL_NAME, Tool
from octavo_scheduler.grammar.schemas.notations import GEMMA_QUOTE
from octavo_scheduler.json_values import Json


class LiteralCalls(CallFormat):
    """An answer's calls are `start`, the calls with `separator` between them, and `end`."""

    head: ClassVar[str]  # before a call's name
    brackets: ClassVar[str]  # around its arguments
    separator: ClassVar[str]
    end: ClassVar[str]

    @abstractmethod
    def write_arguments(self, arguments: Json) -> str:
        """The text between the brackets."""

    @abstractmethod
    def arguments_grammar(self, lark: Lark, tool: Tool) -> str:
        """An expression for the arguments, with their brackets."""

    def write(self, calls: Iterable[Call]) -> str:
        opening, closing = self.brackets[0], self.brackets[1]
        each = (
            f"{self.head}{name}{opening}"
            f"{given if isinstance(given, str) else self.write_arguments(given)}{closing}"
            for name, given in calls
        )
        return self.start + self.separator.join(each) + self.end

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        each = [
            f"{lark.exactly(self.head + '%s', tool.name)} {self.arguments_grammar(lark, tool)}"
            for tool in tools
        ]
        call = lark.rule(" | ".join(each))
        start = lark.text_up_to(self.start) if after_text else lark.exactly(self.start)
        more = f"({lark.exactly(self.separator)} {call})*" * several
        return f"{start} {call} {more} {lark.exactly(self.end)}"

    def read(self, reader: Reader, tools: Mapping[str, Tool], place: CallPlace) -> Reading[bool]:
        if not (yield from reader.skip(self.start, or_cut_off=place.is_expected)):
            return False
        has_call = False
        while name := (yield from self._name(reader)):
            has_call = True
            reader.give(Kind.NAME, name)
            yield from literals.read_arguments(reader, self.end, is_python=self.brackets == "()")
            yield from reader.skip(",")
            is_closed = yield from reader.skip(self.end, or_cut_off=True)
            if is_closed or (yield from reader.is_at_end()):
                reader.taken.clear()
                break
        else:
            yield from reader.drop_if_cut_off()
        return has_call and not reader.taken

    def _name(self, reader: Reader) -> Reading[str]:
        """Takes a call up to its arguments. The name is "" if no call is next."""
        if self.head and not (yield from reader.skip(self.head, or_cut_off=True)):
            return ""
        yield from reader.take_while(str.isspace)
        name = yield from reader.take_while(TOOL_NAME.fullmatch)
        is_call = TOOL_NAME.fullmatch(name) and (yield from reader.skip(self.brackets[0]))
        return name if is_call else ""


@dataclass(frozen=True)
class GemmaCalls(LiteralCalls):
    """Gemma 4's calls."""

    head = "call:"
    brackets = "{}"
    end = "<tool_call|>"
    separator = "<tool_call|><|tool_call>"

    def write_arguments(self, arguments: Json) -> str:
        return ",".join(f"{key}:{self._value(value)}" for key, value in arguments.items())

    def arguments_grammar(self, lark: Lark, tool: Tool) -> str:
        return lark.arguments_of(tool, "gemma", quote_id=lark.marker_ids.get(GEMMA_QUOTE))

    def _value(self, value: object) -> str:
        match value:
            case str():
                return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
            case dict():
                return f"{{{self.write_arguments(value)}}}"
            case list():
                return f"[{','.join(map(self._value, value))}]"
        return json.dumps(value)


@dataclass(frozen=True)
class PythonCalls(LiteralCalls):
    """OLMo 3's calls. Its template writes values as JSON, and the model also as Python does."""

    head = ""
    brackets = "()"
    end = "</function_calls>"
    separator = "\n"

    def write_arguments(self, arguments: Json) -> str:
        return ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())

    def arguments_grammar(self, lark: Lark, tool: Tool) -> str:
        return lark.arguments_of(tool, "keywords")

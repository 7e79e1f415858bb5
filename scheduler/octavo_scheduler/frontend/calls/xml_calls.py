"""Qwen's XML, which writes each argument by itself, and a string with no quotes or escapes.

<tool_call>
<function=read_file>
<parameter=path>
notes.txt
</parameter>
</function>
</tool_call>
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.calls import parameters
from octavo_scheduler.frontend.calls.bare_values import BareValue
from octavo_scheduler.frontend.calls.format import Call, CallFormat, CallPlace
from octavo_scheduler.frontend.calls.lark import Lark
from octavo_scheduler.frontend.calls.parameters import Subschema
from octavo_scheduler.frontend.calls.reader import Kind, Reader, Reading
from octavo_scheduler.frontend.calls.tool import TOOL_NAME, Tool
from octavo_scheduler.grammar.schemas.rules import MAX_MEMBERS, Member
from octavo_scheduler.grammar.schemas.terms import literal

_END = "</tool_call>"
_FUNCTION = "<function="
_FUNCTION_END = "</function>"
_PARAMETER = "<parameter="
_PARAMETER_END = "</parameter>"
_ANY_NAME = r"/[^<>\n]{1,128}/"
# Text in which `read` would find the end of the value.
_ENDS_A_VALUE = (
    r"/(?s:.*)(<\/parameter>(?s:.)|\n<parameter=|\n<\/function>|\n<\/tool_call>)(?s:.*)/"
)


@dataclass(frozen=True)
class XmlCalls(CallFormat):
    """Models often omit a tag, so `<function=` and any one other tag are enough for a call."""

    def write(self, calls: Iterable[Call]) -> str:
        texts = []
        for name, arguments in calls:
            inner = f"{arguments}\n"
            if isinstance(arguments, dict):
                inner = "".join(
                    f"{_PARAMETER}{key}>\n{BareValue.write(value)}\n{_PARAMETER_END}\n"
                    for key, value in arguments.items()
                )
            texts.append(f"{self.start}\n{_FUNCTION}{name}>\n{inner}{_FUNCTION_END}\n{_END}")
        return "\n".join(texts)

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        each = [f'{literal(tool.name + ">")} "\\n" {_arguments(lark, tool)}' for tool in tools]
        ending = lark.exactly(f"{_FUNCTION_END}\n{_END}")
        call = lark.rule(f"({' | '.join(each)}) {ending}")
        function = literal(f"\n{_FUNCTION}")
        start = f"{lark.exactly(self.start)} {function}"
        more = f'("\\n" {start} {call})*' * several
        if after_text:
            start = f"({lark.text_up_to(self.start)} {function} | {lark.text_up_to(_FUNCTION)})"
        return f"{start} {call} {more}"

    def read(self, reader: Reader, tools: Mapping[str, Tool], place: CallPlace) -> Reading[bool]:
        is_marked = bool((yield from reader.skip(self.start, or_cut_off=place.is_expected)))
        is_expected = is_marked or place.is_expected
        name = ""
        if (yield from reader.skip(_FUNCTION, or_cut_off=is_expected)):
            name = yield from reader.take_while(TOOL_NAME.fullmatch)
        is_known = TOOL_NAME.fullmatch(name) if is_marked else name in tools
        is_call = is_known and (yield from reader.skip(">"))
        if not (is_call and (is_expected or (yield from _is_more_of_call(reader)))):
            if reader.taken and is_expected:
                yield from reader.drop_if_cut_off()
            return False
        if not is_expected and (yield from _take_if_quoted(reader)):
            return False
        reader.give(Kind.NAME, name)
        reader.give(Kind.ARGUMENTS, "{")
        tool = tools.get(name) or Tool(name, {}, None, strict=False)
        listed, _, others = parameters.arguments_of(tool._replace(strict=False))
        separator = ""
        while (yield from reader.skip(_PARAMETER, or_cut_off=True)):
            key = yield from reader.take_while(lambda char: char not in ">\n")
            if not (yield from reader.skip(">")):
                break
            reader.give(Kind.ARGUMENTS, f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            subschema = listed.get(key, others)
            value = BareValue.of(subschema, tool) if subschema else BareValue.unknown()
            yield from _read_value(reader, value, listed)
            separator = ", "
        is_closed = yield from reader.skip(_FUNCTION_END, or_cut_off=True)
        if is_closed or not (yield from reader.drop_if_cut_off()):
            reader.give(Kind.ARGUMENTS, "}")
        yield from reader.skip(_END, or_cut_off=True)
        reader.taken.clear()
        return True


def _is_more_of_call(reader: Reader) -> Reading[bool]:
    """Tells a call with no opening tag from a mere mention of `<function=name>`."""
    seen = yield from reader.skip(_PARAMETER, or_cut_off=True)
    seen = seen or (yield from reader.skip(_FUNCTION_END, or_cut_off=True))
    reader.put_back(seen)
    return bool(seen)


def _take_if_quoted(reader: Reader) -> Reading[bool]:
    """Treats calls with no opening tag as text, if they end a Markdown code span or block."""
    seen = []
    while (yield from reader.peek()) and not (yield from reader.is_next(_END)):
        seen.append(closing := (yield from reader.skip(_FUNCTION_END)))
        seen.append((yield from reader.take_while(str.isspace)))
        if not closing:
            seen.append("" if seen[-1] else reader.take())
        elif (yield from reader.is_next("`")) or (yield from reader.is_next("~~~")):
            return True
        elif not (yield from reader.is_next(_FUNCTION)):
            break
    reader.put_back("".join(seen))
    return False


def _read_value(reader: Reader, value: BareValue, listed: Mapping[str, object]) -> Reading[None]:
    """Emits the value as JSON. A string is streamed as it arrives."""
    if (yield from reader.is_next("\n")):
        reader.take()
    reader.give(Kind.ARGUMENTS, '"' * value.is_always_text)
    is_json = not value.is_text and (yield from reader.peek()) in '"[{'
    while not (yield from _skip_end_of_value(reader, listed)):
        if not (char := reader.take()):
            if reader.is_cut_off:
                return
            break
        if value.is_always_text:
            reader.give(Kind.ARGUMENTS, json.dumps(char, ensure_ascii=False)[1:-1])
        elif is_json and char == '"':
            yield from _take_rest_of_string(reader)
    text = "".join(reader.taken)
    reader.give(Kind.ARGUMENTS, '"' if value.is_always_text else value.as_json(text))


def _take_rest_of_string(reader: Reader) -> Reading[None]:
    """Tags are ignored until the JSON string ends, at its quote or at a line break."""
    while (yield from reader.peek()) not in ("", "\n") and (char := reader.take()) != '"':
        if char == "\\" and (yield from reader.peek()) != "\n":
            reader.take()


def _skip_end_of_value(reader: Reader, listed: Mapping[str, object]) -> Reading[bool]:
    """Values may contain closing tags, so a tag ends a value only if more of the call follows."""
    if (first := (yield from reader.peek())) not in ("\n", "<"):
        return first == reader.symbols.get(_END)
    seen = reader.take() if first == "\n" else ""
    if (yield from reader.is_next(_PARAMETER_END, or_cut_off=True)):
        seen += reader.take(len(_PARAMETER_END))
        is_end = yield from _is_rest_of_call(reader, None)
    else:
        is_tag_next = seen and not (yield from reader.peek()).isspace()
        is_end = bool(is_tag_next and (yield from _is_rest_of_call(reader, listed)))
    reader.put_back(seen)
    for _ in seen * is_end:
        reader.chars.popleft()
    return is_end


def _is_rest_of_call(reader: Reader, listed: Mapping[str, object] | None) -> Reading[bool]:
    """Whether an argument or the call's end is next.

    With `listed`, the argument must be in that mapping, and `</function>` must end the call.
    """
    if seen := (yield from reader.skip(_PARAMETER, or_cut_off=listed is None)):
        key = yield from reader.take_while(TOOL_NAME.fullmatch)
        is_rest = listed is None or key in listed
        seen += key
    elif seen := (yield from reader.skip(_FUNCTION_END, or_cut_off=listed is None)):
        is_rest = listed is None or (yield from _is_end_of_call(reader))
    else:
        is_rest = yield from _is_end_of_call(reader)
    reader.put_back(seen)
    return is_rest


def _is_end_of_call(reader: Reader) -> Reading[bool]:
    end = yield from reader.skip(_END, or_cut_off=True)
    reader.put_back(end)
    return bool(end) or (yield from reader.is_at_end())


def _arguments(lark: Lark, tool: Tool) -> str:
    """A strict tool's arguments follow its schema's order. Other tools allow any order."""
    listed, required, others = parameters.arguments_of(tool)

    if odd := next((name for name in listed if {*name} & {">", "\n"}), None):
        reason = "cannot be written in this model's format of calls"
        raise invalid("chat.tools", f"{tool.name}: the argument's name {odd[:200]!r} {reason}")
    values: dict[str, str] = {}  # by their keywords, so that a shared `$ref` is compiled once

    def argument(name: str, subschema: Subschema) -> str:
        own = subschema.schema
        if isinstance(own, dict):
            own = {k: v for k, v in own.items() if k not in ("title", "description", "default")}
        if (key := repr(own)) not in values:
            values[key] = _value(lark, tool, BareValue.of(subschema, tool))
        return lark.rule(f'{literal(_PARAMETER)} {name} ">\\n" {values[key]} "\\n"')

    members = [
        Member(argument(literal(name), each), name in required) for name, each in listed.items()
    ]
    other = ""
    if others:
        other = argument(lark.terminal(" & ~".join([_ANY_NAME, *map(literal, listed)])), others)
    if tool.strict or not 0 < len(members) <= MAX_MEMBERS:
        return lark.in_order(members) + f" ({other})*" * bool(other)
    return lark.in_any_order(members, other) + "?" * (not required)


def _value(lark: Lark, tool: Tool, value: BareValue) -> str:
    """An expression for the value and its closing tag."""
    end = literal(f"\n{_PARAMETER_END}")
    if not value.is_text:
        return f"{value.grammar(lark, tool)} {end}"
    if not value.has_rules:
        return lark.rule(lark.terminal(f"({Lark.ANY_TEXT} {end}) & ~{_ENDS_A_VALUE}"), "[lazy]")
    text = " | ".join(["STRING", *map(literal, value.spellings)])
    frame = f"start: value\nvalue[lazy]: VALUE\nVALUE: (({text}) {end}) & ~{_ENDS_A_VALUE}"
    return lark.bare_text_of(tool, value.reference, frame)

"""The formats whose arguments are a JSON object."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from octavo_scheduler.frontend.calls.format import Call, CallFormat, CallPlace
from octavo_scheduler.frontend.calls.lark import Lark
from octavo_scheduler.frontend.calls.reader import Kind, Reader, Reading
from octavo_scheduler.frontend.calls.tool import TOOL_NAME, Tool

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')


@dataclass(frozen=True)
class JsonCalls(CallFormat):
    """An answer's calls are `start`, `opening`, the calls with `separator` between, and `closing`.

    A call is `head` with its name filled in, its arguments, and `tail`. The parser also takes the
    variations that models make: other whitespace, another order of keys, and an optional list.
    """

    opening: str = ""
    separator: str | None = None  # None if an answer has only one call
    closing: str = ""
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    end: str = ""  # the marker that `closing` ends with, if it has one
    may_omit_start: bool = False  # allowed only before any text, and for a known tool

    def write(self, calls: Iterable[Call]) -> str:
        each = (self.head % name + _as_text(arguments) + self.tail for name, arguments in calls)
        start = "" if self.may_omit_start else self.start
        return start + self.opening + (self.separator or "; ").join(each) + self.closing

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        each = [f"{lark.exactly(self.head, t.name)} {lark.json_of(t)}" for t in tools]
        call = lark.rule(" | ".join(each))
        start = lark.exactly(self.start)
        if after_text:
            start = lark.text_up_to(self.start, self.free_text)
        if self.may_omit_start:
            start = f"({start})?"
        tail = lark.exactly(self.tail)
        separator = self.separator if several else None
        more = f"({tail} {lark.exactly(separator)} {call})*" if separator else ""
        ending = f"{tail} {lark.exactly(self.closing)}"
        if self.closing.startswith("]"):
            # Small models end with `]}`. If the grammar forbids that, they make another call.
            ending = f'({ending} | "]" {tail} {lark.exactly(self.closing[1:])})'
        return f"{start} {lark.exactly(self.opening)} {call} {more} {ending}"

    @property
    def free_text(self) -> str:
        return r"/\s*([^\s{](?s:.*))?/" if self.may_omit_start else Lark.ANY_TEXT

    def read(self, reader: Reader, tools: Mapping[str, Tool], place: CallPlace) -> Reading[bool]:
        is_marked = bool((yield from reader.skip(self.start, or_cut_off=place.is_expected)))
        if not (is_marked or (self.may_omit_start and (place.is_first or place.is_expected))):
            return False
        is_list = is_marked and bool((yield from reader.skip("[")))
        is_name = TOOL_NAME.fullmatch if is_marked else tools.__contains__
        while True:
            if not (
                (yield from self._object(reader, is_name, is_marked))
                or (yield from self._name_and_arguments(reader))
            ):
                if reader.taken and (is_marked or place.is_expected):
                    yield from reader.drop_if_cut_off()
                return False
            reader.taken.clear()
            while self.end and (yield from reader.skip("}")):  # a surplus brace
                pass
            if not (yield from reader.skip("," if is_list else ";")):
                yield from reader.take_while(lambda char: self.end and char.isspace())
                if not (self.end and (yield from reader.is_next("{"))):
                    break
        if is_list and (yield from reader.skip("]")):
            yield from reader.skip("}")  # the last call's brace, misplaced after the list
        yield from reader.skip(self.end, or_cut_off=True)
        reader.taken.clear()
        return True

    def _object(
        self, reader: Reader, is_name: Callable[[str], object], is_marked: bool
    ) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": ...}`. Arguments that follow the name are streamed."""
        if not (yield from reader.skip("{")):
            return False
        name = arguments = ""
        has_begun = has_other_keys = False
        while (key := (yield from self._value(reader))) and (yield from reader.skip(":")):
            yield from reader.take_while(str.isspace)
            if (
                key in _ARGUMENT_KEYS
                and name
                and not has_begun
                and (yield from reader.is_next("{"))
            ):
                has_begun = True
                yield from self._stream(reader, name)
            elif key in _ARGUMENT_KEYS:
                arguments = yield from self._value(reader)
            elif key == '"name"' and not has_begun:
                name = _string_in((yield from self._value(reader)))
                if not is_name(name):
                    return False
            elif key in ('"type"', '"id"'):
                yield from self._value(reader)
            elif is_marked or has_begun:
                has_other_keys = True
                yield from self._value(reader)
            else:  # a JSON answer and not a call, so it must be streamed
                return False
            if not (yield from reader.skip(",")):
                break
        is_closed = yield from reader.skip("}")
        if has_begun or not (
            is_closed and name and (arguments or (is_marked and not has_other_keys))
        ):
            return has_begun
        reader.give(Kind.NAME, name)
        has_none = arguments in ("", "null", '""')
        reader.give(Kind.ARGUMENTS, "{}" if has_none else _string_in(arguments) or arguments)
        return True

    def _name_and_arguments(self, reader: Reader) -> Reading[bool]:
        """Reads Mistral's `name[CALL_ID]id[ARGS]{...}`, where the id is optional."""
        if self.name != "mistral":
            return False
        yield from reader.take_while(str.isspace)
        name = yield from reader.take_while(TOOL_NAME.fullmatch)
        if (yield from reader.skip("[CALL_ID]")):
            yield from reader.take_while(str.isalnum)
        yield from reader.skip("[ARGS]")
        yield from reader.take_while(str.isspace)
        if not (TOOL_NAME.fullmatch(name) and (yield from reader.is_next("{"))):
            return False
        yield from self._stream(reader, name)
        return True

    def _stream(self, reader: Reader, name: str) -> Reading[None]:
        reader.give(Kind.NAME, name)
        yield from self._value(reader, lambda: reader.give(Kind.ARGUMENTS))

    def _value(self, reader: Reader, on_char: Callable[[], None] = lambda: None) -> Reading[str]:
        """Reads one JSON value, unchecked. The end marker ends a value too, except in a string."""
        yield from reader.take_while(str.isspace)
        chars = []
        depth = 0
        in_string = is_escaped = False
        while char := (yield from reader.peek()):
            if in_string:
                in_string = is_escaped or char != '"'
                is_escaped = not is_escaped and char == "\\"
            elif (not depth and char in ",:]}") or (yield from reader.is_next(self.end)):
                break
            else:
                in_string = char == '"'
                depth += (char in "[{") - (char in "]}")
            chars.append(reader.take())
            on_char()
            if not (depth or in_string) and char in '"]}':
                break
        return "".join(chars).strip()


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _string_in(value: str) -> str:
    """The contents of a JSON string, or "" if the value is not a string."""
    try:
        text = json.loads(value) if value.startswith('"') else ""
    except ValueError:
        return ""
    return str(text).encode(errors="replace").decode()

"""Harmony, in which gpt-oss answers with several messages. A call is a message to a function.

<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant
<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from octavo_scheduler.frontend.calls.format import Call, CallFormat, CallPlace
from octavo_scheduler.frontend.calls.lark import Lark
from octavo_scheduler.frontend.calls.reader import Kind, Reader, Reading
from octavo_scheduler.frontend.calls.tool import TOOL_NAME, Tool

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, MESSAGE, END, CALL, RETURN, "<|constrain|>")
NEXT_MESSAGE = f"{START}assistant"

_FUNCTIONS = "functions."
_CALL_HEADERS = (
    f" to={_FUNCTIONS}%s{CHANNEL}commentary json{MESSAGE}",  # as the template writes it
    f"{CHANNEL}commentary to={_FUNCTIONS}%s <|constrain|>json{MESSAGE}",  # as the model mostly does
)
_MAX_HEADER_LENGTH = 256  # a longer one is text


class Header(NamedTuple):
    """What a message is."""

    channel: str  # analysis, commentary or final
    recipient: str  # "" for the user

    def function(self, tools: Mapping[str, Tool]) -> str:
        """The name of the function that the message calls, or "" if it calls none."""
        if self.recipient in tools:
            return self.recipient
        name = self.recipient.removeprefix(_FUNCTIONS)
        return name if name != self.recipient and TOOL_NAME.fullmatch(name) else ""


def read_header(reader: Reader) -> Reading[Header | None]:
    """Takes a header, if one is next. The text of a false start stays in `reader.taken`."""
    for opening in (START, CHANNEL, "to="):
        if text := (yield from reader.skip(opening, or_cut_off=True)):
            break
    else:
        return None
    while not (yield from reader.skip(MESSAGE)):
        if (yield from reader.drop_if_cut_off()) or len(text) > _MAX_HEADER_LENGTH:
            return None
        if not (char := reader.take()):
            return None
        text += char
    text = reader.spelled(text)
    channel = re.search(rf"{re.escape(CHANNEL)}\s*(analysis|commentary|final)", text)
    recipient = re.search(r"to=([^\s<]+)", text)
    return Header(channel[1] if channel else "", recipient[1] if recipient else "")


def read_content(reader: Reader, kind: Kind) -> Reading[bool]:
    """Streams a message's content, and drops the message's end. Returns whether there was any."""
    has_content = False
    while (yield from reader.peek()):
        if (yield from _skip_end(reader)):
            break
        reader.take()
        reader.give(kind)
        has_content = True
    reader.taken.clear()
    return has_content


def read_call(reader: Reader, name: str) -> Reading[None]:
    """Reads the content of a message to that function."""
    reader.give(Kind.NAME, name)
    if not (yield from read_content(reader, Kind.ARGUMENTS)):
        reader.give(Kind.ARGUMENTS, "" if reader.is_cut_off else "{}")


def _skip_end(reader: Reader) -> Reading[bool]:
    """The model sometimes begins the next message without ending this one."""
    for marker in (END, CALL, RETURN):
        if (yield from reader.is_next(marker, or_cut_off=True)):
            return bool((yield from reader.skip(marker, or_cut_off=True)))
    return (yield from reader.is_next(START)) or (yield from reader.is_next(CHANNEL))


@dataclass(frozen=True)
class HarmonyCalls(CallFormat):
    """An answer has one call at most, since a call's end is one of the model's end tokens."""

    def write(self, calls: Iterable[Call]) -> str:
        return (CALL + NEXT_MESSAGE).join(
            _CALL_HEADERS[0] % name
            + (given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
            for name, given in calls
        )

    def read(self, reader: Reader, tools: Mapping[str, Tool], place: CallPlace) -> Reading[bool]:
        header = yield from read_header(reader)
        if name := header and header.function(tools):
            yield from read_call(reader, name)
        return bool(name)

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        each = [
            f"({' | '.join(lark.exactly(header, tool.name) for header in _CALL_HEADERS)}) "
            + lark.json_of(tool)
            for tool in tools
        ]
        call = lark.rule(" | ".join(each))
        if not after_text:
            return call
        opening = lark.exactly(f"{CHANNEL}commentary{MESSAGE}")
        return f"({opening} {lark.text_up_to(END)} {lark.exactly(NEXT_MESSAGE)})? {call}"

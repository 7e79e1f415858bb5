"""Splits an answer whose parts are Harmony's messages, each on its channel."""

from octavo_scheduler.frontend.calls import harmony
from octavo_scheduler.frontend.calls.reader import Kind, Reading
from octavo_scheduler.frontend.output.parser import OutputParser


class ChannelParser(OutputParser):
    """Analysis is reasoning, and so is a message to a tool that was not offered, such as `python`.

    The final message is text, as are commentary for the user and anything that has no header.
    """

    def _parse(self) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        begun = {Kind.TEXT} if syntax.starts_in_text else set()
        while (yield from reader.peek()):
            header = None if self.is_reasoning else (yield from harmony.read_header(reader))
            if header and syntax.calls and (name := header.function(syntax.tools)):
                yield from harmony.read_call(reader, name)
                continue
            if header:
                reader.taken.clear()
                is_for_user = header.recipient in ("", "user", "all")
                self.is_reasoning = header.channel == "analysis" or not is_for_user
            kind = Kind.REASONING if self.is_reasoning else Kind.TEXT
            reader.give(kind, "\n" if header and kind in begun else None)
            if (yield from harmony.read_content(reader, kind)):
                begun.add(kind)
            self.is_reasoning = False

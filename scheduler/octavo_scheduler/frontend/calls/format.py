"""What a format of tool calls must supply: its text, its parser and its grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from octavo_scheduler.frontend.calls.lark import Lark
from octavo_scheduler.frontend.calls.reader import Reader, Reading
from octavo_scheduler.frontend.calls.tool import Tool
from octavo_scheduler.json_values import Json

# A name and arguments; arguments that are not a JSON object stay text.
Call = tuple[str, Json | str]


class CallPlace(NamedTuple):
    """Where in an answer a parser looks for calls."""

    is_first: bool  # no text has come yet
    is_expected: bool  # if so, a call's start that max_tokens cuts off is dropped


@dataclass(frozen=True)
class CallFormat(ABC):
    """One model family's way to write calls. The three methods must agree with each other."""

    name: str  # for --tool-call-parser
    start: str  # the marker that opens calls
    # Text that identifies this format in a prompt with tools, for templates that omit past calls.
    sign: str = ""

    @abstractmethod
    def write(self, calls: Iterable[Call]) -> str:
        """The text of some calls, as the model would have written them."""

    @abstractmethod
    def read(self, reader: Reader, tools: Mapping[str, Tool], place: CallPlace) -> Reading[bool]:
        """Gives the reader the calls that are next, each as its name and its arguments in JSON.

        Returns False if no call is next. The text of a false start then stays in `reader.taken`.
        """

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        """An expression for one call of `tools`, or `several`. `after_text` allows text first."""

    @property
    def free_text(self) -> str:
        """A terminal for any answer whose start `read` would not parse as a call."""
        return Lark.ANY_TEXT

    def is_used_in(self, prompt: str, name: str, key: str) -> bool:
        """Whether a template has written a call in this format. `key` names its first argument."""
        opening = self.write([(name, {key: ""})]).partition(key)[0]
        return opening in re.sub(r"\[CALL_ID\]\w+", "", prompt)

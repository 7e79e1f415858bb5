"""How models write reasoning and tool calls. Prompts, grammars and the parser all follow these."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

# A marker that the vocabulary has as an added token counts only as that token, and else as text.
MARKERS = (
    *("<think>", "</think>", "[THINK]", "[/THINK]"),
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning comes first in an answer, between two markers."""

    start: str
    end: str
    gap: str = ""  # between it and the answer


THINK = ReasoningFormat("<think>", "</think>", "\n\n")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
REASONING_FORMATS = {"qwen3": THINK, "deepseek_r1": THINK, "mistral": MISTRAL_THINK}


@dataclass(frozen=True)
class CallFormat:
    """An answer's calls are `start`, `opening`, the calls with `separator` between, and `closing`.

    A call is `head` with its name filled in, its arguments, and `tail`.
    """

    name: str  # for --tool-call-parser
    start: str  # a marker; without one, calls are recognised only at the start of an answer
    opening: str = ""
    separator: str | None = None  # None if an answer has only one call
    closing: str = ""
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    end: str = ""  # the marker that `closing` ends with, if it has one

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of some calls, given each one's name and arguments."""
        each = (self.head % name + arguments + self.tail for name, arguments in calls)
        return self.start + self.opening + (self.separator or "; ").join(each) + self.closing

    def is_used_in(self, text: str, name: str) -> bool:
        """Whether a template has written a call of that name in this format."""
        text = re.sub(r"\[CALL_ID\]\w+", "", text)
        return self.start + self.opening + self.head % name + "{" in text


_MISTRAL = CallFormat("mistral", "[TOOL_CALLS]", "[", ", ", "]")
# For a template that knows no tools. SmolLM2 was trained on calls of this shape.
OWN_FORMAT = CallFormat("json", "<tool_call>", "[", ", ", "]</tool_call>", end="</tool_call>")
CALL_FORMATS = (
    CallFormat(
        "hermes",
        "<tool_call>",
        "\n",
        "\n</tool_call>\n<tool_call>\n",
        "\n</tool_call>",
        end="</tool_call>",
    ),
    _MISTRAL,
    replace(_MISTRAL, opening=" ["),
    CallFormat("mistral", "[TOOL_CALLS]", separator="[TOOL_CALLS]", head="%s[ARGS]", tail=""),
    OWN_FORMAT,
    CallFormat("llama3_json", "", head='{"name": "%s", "parameters": '),
)


@dataclass(frozen=True)
class Syntax:
    """What one answer may hold beside its text."""

    marker_ids: dict[str, int]  # of the markers that are tokens
    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it
    calls: CallFormat | None = None
    tool_names: frozenset[str] = frozenset()
    must_call: bool = False
    is_format_foreign: bool = False  # to the model, which then needs a grammar to keep to it
    may_call_after_text: bool = True

"""How models mark their reasoning, and what one answer may hold beside its text."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from octavo_scheduler.frontend.calls import harmony
from octavo_scheduler.frontend.calls.format import CallFormat
from octavo_scheduler.frontend.calls.tool import Tool

# If the vocabulary has a marker as an added token, only that token counts. Otherwise its text does.
MARKERS = (
    *("<think>", "</think>", "[THINK]", "[/THINK]"),
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<|tool_call|>", "<|/tool_call|>", "<|python_tag|>"),
    *("<function_calls>", "</function_calls>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *harmony.MARKERS,
)
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def marker_ids(added_ids: Mapping[str, int]) -> dict[str, int]:
    """The ids of the markers that are among a vocabulary's added tokens."""
    others = () if harmony.CHANNEL in added_ids else harmony.MARKERS  # Phi has an <|end|> too
    return {m: added_ids[m] for m in MARKERS if m in added_ids and m not in others}


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning comes first in an answer, between two markers."""

    start: str
    end: str
    gap: str = ""  # between the reasoning and the answer
    # Markers around an answer that follows reasoning.
    answer_start: str = ""
    answer_end: str = ""
    text_start: str = ""  # before an answer's text, with or without reasoning, but not before calls
    efforts: tuple[str, ...] = EFFORTS  # those that the model may know
    reopening: str = ""  # the text with which a model may go from ended reasoning to more of it

    @property
    def markers(self) -> set[str]:
        """The markers that open and close the reasoning."""
        return {each for each in MARKERS if each in self.start or each in self.end}


THINK = ReasoningFormat("<think>", "</think>", "\n\n")
HARMONY = ReasoningFormat(
    f"{harmony.CHANNEL}analysis{harmony.MESSAGE}",
    harmony.END,
    harmony.NEXT_MESSAGE,
    text_start=f"{harmony.CHANNEL}final{harmony.MESSAGE}",
    efforts=("low", "medium", "high"),
    reopening=f"{harmony.END}{harmony.NEXT_MESSAGE}{harmony.CHANNEL}analysis",
)
# Detection tries them on a template in this order.
REASONING_FORMATS = {
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "openai_gptoss": HARMONY,
    "granite": ReasoningFormat("<think>", "</think>", "", "<response>", "</response>"),
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "olmo3": THINK,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}


@dataclass(frozen=True)
class Syntax:
    """What one answer may hold beside its text."""

    marker_ids: dict[str, int]  # of the markers that are tokens
    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has already opened the reasoning
    starts_in_text: bool = False  # the prompt has written any `text_start`
    calls: CallFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called, by name
    must_call: bool = False
    is_format_foreign: bool = False  # the model was not trained on it, so a grammar enforces it
    may_call_after_text: bool = True

"""Every tool-call format, in the order in which detection tries them on a template."""

from dataclasses import replace

from octavo_scheduler.frontend.calls.format import CallFormat
from octavo_scheduler.frontend.calls.harmony import CHANNEL, HarmonyCalls
from octavo_scheduler.frontend.calls.json_calls import JsonCalls
from octavo_scheduler.frontend.calls.literal_calls import GemmaCalls, PythonCalls
from octavo_scheduler.frontend.calls.xml_calls import XmlCalls

_MISTRAL = JsonCalls("mistral", "[TOOL_CALLS]", opening="[", separator=", ", closing="]")
_LIST = replace(_MISTRAL, name="json", start="<tool_call>")
# For a template that knows no tools. SmolLM2 was trained on calls of this shape.
OWN_FORMAT = replace(_LIST, closing="]</tool_call>", end="</tool_call>")

FORMATS: tuple[CallFormat, ...] = (
    JsonCalls(
        "hermes",
        "<tool_call>",
        sign='<tool_call>\n{"name": ',
        opening="\n",
        separator="\n</tool_call>\n<tool_call>\n",
        closing="\n</tool_call>",
        end="</tool_call>",
    ),
    XmlCalls("qwen3_xml", "<tool_call>", sign="<tool_call>\n<function="),
    GemmaCalls("gemma4", "<|tool_call>"),
    HarmonyCalls("openai", CHANNEL),
    PythonCalls("olmo3", "<function_calls>"),
    _MISTRAL,
    replace(_MISTRAL, opening=" ["),
    JsonCalls("mistral", "[TOOL_CALLS]", separator="[TOOL_CALLS]", head="%s[ARGS]", tail=""),
    OWN_FORMAT,
    replace(
        _LIST,
        name="phi4_mini_json",
        start="<|tool_call|>",
        sign="<|/tool|>",
        closing="]<|/tool_call|>",
        end="<|/tool_call|>",
    ),
    replace(_LIST, name="granite", start="<|tool_call|>", sign="only with <|tool_call|>"),
    JsonCalls(
        "llama3_json", "<|python_tag|>", head='{"name": "%s", "parameters": ', may_omit_start=True
    ),
)
ALIASES = {"qwen3_coder": "qwen3_xml"}  # vLLM has both names

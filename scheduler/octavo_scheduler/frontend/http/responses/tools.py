"""The tools of a request to /v1/responses, each as the function that the model is shown."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field
from pydantic_core import from_json

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.chat.conversation import paragraphs
from octavo_scheduler.frontend.http.body.strict import Strict
from octavo_scheduler.frontend.http.body.tagged import by_type
from octavo_scheduler.frontend.http.openai import bodies
from octavo_scheduler.frontend.http.openai.requests import json_text, tool_of
from octavo_scheduler.json_values import Json

SEARCH = "tool_search"
_INPUT = "input"  # the one argument of a custom tool's function
# Prefixes of the types of tools that OpenAI's own servers run.
_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("programmatic_tool_calling", "clock"),
)
_IDLE = {"defer_loading", "allowed_callers", "output_schema", "async"}


class FunctionTool(bodies.Function):
    """A tool that takes JSON."""

    ignored = _IDLE
    type: Literal["function"]


class InputFormat(Strict):
    """What a custom tool's input is."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Strict):
    """A tool that takes free text, such as a patch."""

    ignored = _IDLE
    type: Literal["custom"]
    name: str
    description: str = ""
    format: InputFormat = InputFormat()


_GroupedTool: Any = by_type({"function": FunctionTool, "custom": CustomTool})


class Namespace(Strict):
    """A set of tools, such as those of one MCP server."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[_GroupedTool] = Field(fail_fast=True)


class SearchTool(Strict):
    """A tool that finds more tools. Unless the client runs it, the request already has them all."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json | None = None


class HostedTool(BaseModel):
    """A tool that only OpenAI can run. The model is not shown it."""

    type: str


AnyTool: Any = by_type(
    {
        "function": FunctionTool,
        "custom": CustomTool,
        "namespace": Namespace,
        SEARCH: SearchTool,
        "(hosted)": HostedTool,
    },
    member_of=lambda kind: "(hosted)" if kind.startswith(_HOSTED) else kind,
)


class Origin(NamedTuple):
    """The tool behind a function, as the caller knows it."""

    type: str
    name: str
    namespace: str | None = None
    about: str = ""  # the namespace's description


def function_name(name: str, namespace: str | None) -> str:
    """Joins the two names without a dot, since some models have never seen a dot in a name."""
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def functions_of(
    tools: Iterable[BaseModel], namespace: Namespace | None = None
) -> Iterator[tuple[pb.Tool, Origin]]:
    prefix, about = (namespace.name, namespace.description) if namespace else (None, "")
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from functions_of(tool.tools, tool)
        elif isinstance(tool, SearchTool) and tool.execution == "client":
            schema = json_text(tool.parameters)
            function = pb.Tool(name=SEARCH, description=tool.description, parameters=schema)
            yield function, Origin(SEARCH, SEARCH)
        elif isinstance(tool, FunctionTool | CustomTool):
            function = tool_of(tool) if isinstance(tool, FunctionTool) else _custom_function(tool)
            function.name = function_name(tool.name, prefix)
            yield function, Origin(tool.type, tool.name, prefix, about)


def describe_namespaces(functions: Iterable[tuple[pb.Tool, Origin]]) -> None:
    """Adds each namespace's description to its first function only, since it may be long."""
    described = set()
    for function, origin in functions:
        if origin.about and origin.namespace not in described:
            described.add(origin.namespace)
            function.description = paragraphs([origin.about, function.description])


def is_known(kind: str) -> bool:
    return kind in ("function", "custom", "namespace", SEARCH) or kind.startswith(_HOSTED)


def custom_arguments(text: str) -> str:
    return json_text({_INPUT: text})


def custom_input(arguments: str) -> str:
    """The text in a call of a custom tool's function, whatever the model has named its argument."""
    with suppress(ValueError):
        value = from_json(arguments, allow_partial="trailing-strings")
        if isinstance(value, dict) and len(value) <= 1:
            text = next(iter(value.values()), "")
            return text if isinstance(text, str) else json_text(text)
    return arguments


def _custom_function(tool: CustomTool) -> pb.Tool:
    """A regular expression is enforced. A Lark grammar is only shown, since the text is in JSON."""
    text: Json = {"type": "string"}
    description = tool.description
    form = tool.format
    is_regex = form.type == "grammar" and form.syntax == "regex"
    if is_regex:
        text["pattern"] = f"^(?:{form.definition})$"
    elif form.type == "grammar":
        description += f"\n\nThe {_INPUT} must follow this Lark grammar:\n{form.definition}"
    schema = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
    return pb.Tool(
        name=tool.name,
        description=description.strip(),
        parameters=json_text(schema),
        strict=is_regex,
    )

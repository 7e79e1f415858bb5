"""What a request to /v1/responses may hold, and its translation into ours."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.http.body.strict import Int, Strict, Texts
from octavo_scheduler.frontend.http.call import Call
from octavo_scheduler.frontend.http.openai import bodies, requests
from octavo_scheduler.frontend.http.responses import history, tools
from octavo_scheduler.frontend.http.responses.tools import AnyTool, Origin
from octavo_scheduler.frontend.validation.checks import MAX_MESSAGES
from octavo_scheduler.json_values import Json

_FIELD_NAMES = {
    "chat": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format",
    "json_object": "text.format",
}
_REPEATED = {"instructions", "tool_choice", "parallel_tool_calls", "text", "reasoning"}
_REPEATED |= {"max_output_tokens", "temperature", "top_p", "top_logprobs", "metadata", "truncation"}


class NamedTool(Strict):
    """A `tool_choice` of one tool."""

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _AllowedTool(BaseModel):
    type: str
    name: str = ""
    namespace: str | None = None


class AllowedTools(Strict):
    """A `tool_choice` that shows the model only some of the tools, or of their namespaces."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_AllowedTool] = Field(fail_fast=True)


class TextFormat(bodies.NamedSchema):
    """The form of the answer."""

    ignored = {"strict"}
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"


class TextSettings(Strict):
    """The settings of the answer's text."""

    ignored = {"verbosity"}
    format: TextFormat = TextFormat()


class ReasoningSettings(Strict):
    """The reasoning comes whole, so there is no summary."""

    ignored = {"summary", "generate_summary", "context", "mode"}
    effort: bodies.ReasoningEffort | None = None


class ResponsesBody(bodies.GenerationBody):
    """The body of /v1/responses."""

    ignored = bodies.GenerationBody.ignored - {"metadata"}
    ignored |= {"client_metadata", "access_programs", "storage_routing"}
    ignored |= {"max_tool_calls"}  # which limits only hosted tools
    settled = {"background": [False]}
    previous_response_id: str | None = None
    input: list[history.Item] = Field(fail_fast=True, max_length=MAX_MESSAGES)
    instructions: str | None = None
    tools: list[AnyTool] = Field([], fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    max_output_tokens: Int | None = Field(None, ge=1)
    top_logprobs: Int = 0
    include: Texts = []  # every value except logprobs names something that Octavo never returns
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: Json = {}
    metadata: Json = {}

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("previous_response_id")
    @classmethod
    def _is_refused(cls, _value: str) -> None:
        raise ValueError("is not supported, since nothing is stored: send the history as input")


@dataclass(frozen=True)
class ResponsesCall(Call):
    """A call to /v1/responses."""

    logprobs: int | None  # how many alternatives to show beside each token, if any logprobs
    repeated: Json  # the settings that the reply repeats
    origins: dict[str, Origin]  # by the function's name


def responses_call(body: ResponsesBody) -> ResponsesCall:
    request = requests.generation_request(body, body.max_output_tokens)
    request.logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in body.include
    request.top_logprobs = body.top_logprobs
    if body.text.format.type == "json_schema":
        request.constraint.json_schema = requests.json_text(body.text.format.described())
    elif body.text.format.type == "json_object":
        request.constraint.json_object = True
    requests.set_json_style(request, body.disable_any_whitespace)
    functions = _functions(body)
    tools.describe_namespaces(functions)
    system = [pb.ChatMessage(role="system", content=body.instructions)] if body.instructions else []
    chat = pb.Chat(
        messages=[*system, *history.messages_of(body.input)],
        drop_oldest_messages=body.truncation == "auto",
        tools=[function for function, _ in functions],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort or "",
        template_kwargs_json=requests.json_text(body.chat_template_kwargs or None),
    )
    request.chat.CopyFrom(chat)
    repeated = body.model_dump(include=_REPEATED, by_alias=True)
    repeated["tools"] = [
        tool.model_dump() for tool in body.tools if not isinstance(tool, tools.HostedTool)
    ]
    if body.text.format.type != "json_schema":
        repeated["text"]["format"] = {"type": body.text.format.type}
    return ResponsesCall(
        [request],
        body.stream,
        _FIELD_NAMES,
        logprobs=body.top_logprobs if request.logprobs else None,
        repeated=repeated,
        origins={function.name: origin for function, origin in functions},
    )


def _functions(body: ResponsesBody) -> list[tuple[pb.Tool, Origin]]:
    """The tools that the model is shown. The history may repeat one, or add more."""
    found = list(tools.functions_of(body.tools))
    added = {each[0].name: each for each in tools.functions_of(history.added_tools(body.input))}
    for function, _ in found:
        added.pop(function.name, None)
    found += added.values()
    if not isinstance(choice := body.tool_choice, AllowedTools):
        return found
    if odd := [each.type for each in choice.tools if not tools.is_known(each.type)]:
        raise invalid("tool_choice", f"allows a tool of the unknown type {odd[0][:200]!r}")
    named = [each for each in choice.tools if each.type in ("function", "custom")]
    names = {tools.function_name(each.name, each.namespace) for each in named}
    if unknown := names - {function.name for function, _ in found}:
        raise invalid("tool_choice", f"allows {min(unknown)[:200]!r}, and tools has none such")
    names |= {each.type for each in choice.tools if each.type == tools.SEARCH}
    namespaces = {each.name for each in choice.tools if each.type == "namespace"}
    return [each for each in found if each[0].name in names or each[1].namespace in namespaces]


def _tool_choice(choice: str | NamedTool | AllowedTools) -> pb.ToolChoice:
    if isinstance(choice, NamedTool):
        return pb.ToolChoice(function=tools.function_name(choice.name, choice.namespace))
    return requests.tool_choice_of(choice if isinstance(choice, str) else choice.mode)

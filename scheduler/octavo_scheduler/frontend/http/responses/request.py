"""What a request to /v1/responses may hold, and its translation into ours."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag, field_validator, model_validator

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.http.body.strict import Int, Strict
from octavo_scheduler.frontend.http.call import Call
from octavo_scheduler.frontend.http.openai import bodies, requests
from octavo_scheduler.frontend.http.openai.bodies import Json

_FIELD_NAMES = {
    "chat": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format",
    "json_object": "text.format",
}
_REPEATED = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"}
_REPEATED |= {"max_output_tokens", "temperature", "top_p", "top_logprobs", "metadata"}


# The items of a history are earlier outputs, with whatever a client library has added to them.


class _TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


_Parts = Annotated[list[_TextPart], Field(fail_fast=True)]


class _MessageItem(BaseModel):
    role: str
    content: str | _Parts


class _CallItem(BaseModel):
    call_id: str
    name: str
    arguments: str


class _ResultItem(BaseModel):
    call_id: str
    output: str | _Parts


class _ReasoningItem(BaseModel):
    content: _Parts | None = None
    summary: _Parts | None = None


_Item = Annotated[
    Annotated[_MessageItem, Tag("message")]
    | Annotated[_CallItem, Tag("function_call")]
    | Annotated[_ResultItem, Tag("function_call_output")]
    | Annotated[_ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message="must be a message, a function_call, its output, or reasoning",
    ),
]


class FunctionTool(bodies.Function):
    """A tool, or a `tool_choice` of one. Only functions are supported."""

    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") != "function":
            raise ValueError(f"the type {tool.get('type')} is not supported, but only function")
        return tool


class TextFormat(bodies.NamedSchema):
    """The form of the answer."""

    ignored = {"description", "strict"}
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"


class TextSettings(Strict):
    """The settings of the answer's text."""

    settled = {"verbosity": ["medium"]}
    format: TextFormat = TextFormat()


class ReasoningSettings(Strict):
    """The reasoning comes whole, so there is no summary."""

    ignored = {"summary", "generate_summary"}
    effort: bodies.ReasoningEffort | None = None


class ResponsesBody(bodies.GenerationBody):
    """The body of /v1/responses."""

    ignored = bodies.GenerationBody.ignored - {"metadata"}
    settled = {"background": [False], "truncation": ["disabled"]}
    previous_response_id: str | None = None
    input: list[_Item] = Field(fail_fast=True)
    instructions: str | None = None
    tools: list[FunctionTool] = Field([], fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    max_output_tokens: Int | None = Field(None, ge=1)
    top_logprobs: Int = 0
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        [], fail_fast=True
    )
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


def responses_call(body: ResponsesBody) -> ResponsesCall:
    request = requests.generation_request(body, body.max_output_tokens)
    request.logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in body.include
    request.top_logprobs = body.top_logprobs
    if body.text.format.type == "json_schema":
        request.constraint.json_schema = requests.json_text(body.text.format.schema_)
    elif body.text.format.type == "json_object":
        request.constraint.json_object = True
    chat = pb.Chat(
        messages=_messages(body),
        tools=map(requests.tool_of, body.tools),
        tool_choice=requests.tool_choice_of(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort or "",
        template_kwargs_json=requests.json_text(body.chat_template_kwargs or None),
    )
    request.chat.CopyFrom(chat)
    repeated = body.model_dump(include=_REPEATED, by_alias=True)
    if body.text.format.type != "json_schema":
        repeated["text"]["format"] = {"type": body.text.format.type}
    return ResponsesCall(
        [request],
        body.stream,
        _FIELD_NAMES,
        logprobs=body.top_logprobs if request.logprobs else None,
        repeated=repeated,
    )


def _messages(body: ResponsesBody) -> list[pb.ChatMessage]:
    """An answer's reasoning, text and calls are items of their own, and become one message."""
    messages = []
    if body.instructions:
        messages.append(pb.ChatMessage(role="system", content=body.instructions))
    for item in body.input:
        if isinstance(item, _ResultItem):
            content = requests.text_of(item.output)
            messages.append(pb.ChatMessage(role="tool", content=content, tool_call_id=item.call_id))
            continue
        role = requests.role_of(item.role) if isinstance(item, _MessageItem) else "assistant"
        last = messages[-1] if messages else pb.ChatMessage()
        follows_text = last.content and not last.tool_calls and not isinstance(item, _CallItem)
        if role != "assistant" or last.role != "assistant" or follows_text:
            messages.append(last := pb.ChatMessage(role=role))
        if isinstance(item, _CallItem):
            last.tool_calls.add(id=item.call_id, name=item.name, arguments=item.arguments)
        elif isinstance(item, _ReasoningItem):
            last.reasoning += requests.text_of(item.content or item.summary or "")
        else:
            last.content += requests.text_of(item.content)
    return messages

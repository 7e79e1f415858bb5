"""The items of a request's input, and the messages that they make.

Items are earlier outputs, with whatever a client library has added to them.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.chat.conversation import paragraphs
from octavo_scheduler.frontend.http.body.strict import Lenient
from octavo_scheduler.frontend.http.body.tagged import by_type
from octavo_scheduler.frontend.http.openai.requests import json_text, text_of
from octavo_scheduler.frontend.http.responses import tools
from octavo_scheduler.frontend.http.responses.tools import AnyTool


class _TextPart(Lenient):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


_Parts = Annotated[list[_TextPart], Field(fail_fast=True)]


class _Message(Lenient):
    role: str
    content: str | _Parts


class _Reasoning(Lenient):
    content: _Parts | None = None
    summary: _Parts | None = None


class _Call(Lenient):
    call_id: str
    name: str
    namespace: str | None = None

    def arguments_text(self) -> str:
        raise NotImplementedError


class _FunctionCall(_Call):
    arguments: str

    def arguments_text(self) -> str:
        return self.arguments


class _CustomCall(_Call):
    input: str

    def arguments_text(self) -> str:
        return tools.custom_arguments(self.input)


class _SearchCall(_Call):
    name: str = tools.SEARCH
    arguments: Any = None

    def arguments_text(self) -> str:
        return json_text(self.arguments)


class _Result(Lenient):
    call_id: str
    output: str | _Parts


class _MoreTools(Lenient):
    """Tools that the model may call from here on. A `call_id` marks them as a search's result."""

    call_id: str | None = None
    tools: list[AnyTool] = Field(fail_fast=True)


Item = by_type(
    {
        "message": _Message,
        "reasoning": _Reasoning,
        "function_call": _FunctionCall,
        "function_call_output": _Result,
        "custom_tool_call": _CustomCall,
        "custom_tool_call_output": _Result,
        "tool_search_call": _SearchCall,
        "tool_search_output": _MoreTools,
        "additional_tools": _MoreTools,
    },
    default="message",
)


def added_tools(items: Iterable[BaseModel]) -> Iterator[BaseModel]:
    return (tool for item in items if isinstance(item, _MoreTools) for tool in item.tools)


def messages_of(items: Iterable[BaseModel]) -> Iterator[pb.ChatMessage]:
    """Joins an answer's reasoning, text and calls, which are separate items, into one message."""
    answer: list[BaseModel] = []
    has_text = has_calls = False
    for item in items:
        other = _other_message(item)
        if answer and (other or (has_text and not has_calls and not isinstance(item, _Call))):
            yield _answer(answer)
            answer, has_text, has_calls = [], False, False
        if other:
            yield other
        elif not isinstance(item, _MoreTools):
            answer.append(item)
            has_text |= isinstance(item, _Message) and bool(text_of(item.content))
            has_calls |= isinstance(item, _Call)
    if answer:
        yield _answer(answer)


def _other_message(item: BaseModel) -> pb.ChatMessage | None:
    """The message for an item that is not the assistant's."""
    if isinstance(item, _Message) and item.role != "assistant":
        return pb.ChatMessage(role=item.role, content=text_of(item.content))
    if isinstance(item, _Result):
        return pb.ChatMessage(role="tool", content=text_of(item.output), tool_call_id=item.call_id)
    if isinstance(item, _MoreTools) and item.call_id:
        names = ", ".join(function.name for function, _ in tools.functions_of(item.tools))
        content = f"These tools can now be called: {names or 'none'}"
        return pb.ChatMessage(role="tool", content=content, tool_call_id=item.call_id)
    return None


def _answer(items: list[BaseModel]) -> pb.ChatMessage:
    thoughts = [
        each.content or each.summary or "" for each in items if isinstance(each, _Reasoning)
    ]
    return pb.ChatMessage(
        role="assistant",
        content=paragraphs(text_of(each.content) for each in items if isinstance(each, _Message)),
        reasoning=paragraphs(map(text_of, thoughts)),
        tool_calls=[
            pb.ToolCall(
                id=each.call_id,
                name=tools.function_name(each.name, each.namespace),
                arguments=each.arguments_text(),
            )
            for each in items
            if isinstance(each, _Call)
        ],
    )

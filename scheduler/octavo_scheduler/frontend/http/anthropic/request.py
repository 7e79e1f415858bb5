"""Turns a request of the Messages API into ours."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.chat.conversation import paragraphs
from octavo_scheduler.frontend.http.anthropic import bodies, signatures
from octavo_scheduler.frontend.http.call import Call
from octavo_scheduler.frontend.http.openai.requests import (
    generation_request,
    json_text,
    set_json_style,
)

FIELD_NAMES = {
    "stop": "stop_sequences",
    "json_schema": "output_config.format",
    "thinking_token_budget": "thinking.budget_tokens",
}
_MODES = {"auto": pb.ToolChoice.MODE_AUTO, "any": pb.ToolChoice.MODE_REQUIRED}
# Claude Code sends this header as a system block. It differs between requests, so in the prompt it
# would leave no prefix to be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\s*")


@dataclass(frozen=True)
class MessagesCall(Call):
    """A call to /v1/messages."""

    eager_tools: frozenset[str]  # tools whose arguments are streamed before they are checked
    omits_thinking: bool  # the signature then carries the reasoning, in place of the block


def messages_call(body: bodies.MessagesBody) -> MessagesCall:
    request = generation_request(body, body.max_tokens)
    prompt = count_tokens_request(body)
    request.chat.CopyFrom(prompt.chat)
    if prompt.HasField("constraint"):
        request.constraint.CopyFrom(prompt.constraint)
    set_json_style(request, body.disable_any_whitespace)
    request.stopping.stop.extend(body.stop_sequences)
    request.stopping.fit_max_tokens = True
    thinking = body.thinking
    request.include_reasoning = thinking.type != "disabled"
    if thinking.type == "enabled" and thinking.budget_tokens is not None:
        request.thinking_token_budget = thinking.budget_tokens
    eager = frozenset(tool.name for tool in _tools(body) if tool.eager_input_streaming)
    return MessagesCall([request], body.stream, FIELD_NAMES, eager, thinking.display == "omitted")


def count_tokens_request(body: bodies.CountTokensBody) -> pb.TokenizeRequest:
    if not body.messages:
        raise invalid("messages", "is empty")
    messages = list(_messages(body))
    last = messages[-1] if messages else pb.ChatMessage()
    is_prefill = last.role == "assistant" and not last.tool_calls
    if is_prefill and not last.content:
        messages.pop()
    choice = body.tool_choice
    chat = pb.Chat(
        messages=messages,
        continue_final_message=is_prefill and bool(last.content),
        tools=map(_tool, _tools(body)),
        tool_choice=pb.ToolChoice(function=choice.name)
        if choice.name
        else pb.ToolChoice(mode=_MODES.get(choice.type, pb.ToolChoice.MODE_NONE)),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort="none" if body.thinking.type == "disabled" else body.output_config.effort,
        template_kwargs_json=json_text(body.chat_template_kwargs or None),
    )
    request = pb.TokenizeRequest(model=body.model, chat=chat)
    if form := body.output_config.format or body.output_format:
        request.constraint.json_schema = json_text(form.schema_)
    return request


def _tools(body: bodies.CountTokensBody) -> list[bodies.Tool]:
    return [tool for tool in body.tools if isinstance(tool, bodies.Tool)]


def _tool(tool: bodies.Tool) -> pb.Tool:
    description = tool.description
    if tool.input_examples:
        examples = f"Examples of its arguments: {json_text(tool.input_examples)}"
        description = paragraphs([description, examples])
    parameters = json_text(tool.input_schema)
    return pb.Tool(
        name=tool.name, description=description, parameters=parameters, strict=tool.strict
    )


def _messages(body: bodies.CountTokensBody) -> Iterator[pb.ChatMessage]:
    """As at Anthropic, messages of one role in a row are one turn."""
    system = (_BILLING_HEADER.sub("", each.text) for each in body.system)
    if text := paragraphs(system):
        yield pb.ChatMessage(role="system", content=text)
    for role, run in groupby(body.messages, lambda message: message.role):
        blocks = [block for message in run for block in message.content]
        yield from [_assistant(blocks)] if role == "assistant" else _turn(role, blocks)


def _assistant(blocks: list[bodies.Block]) -> pb.ChatMessage:
    calls = [each for each in blocks if isinstance(each, bodies.ToolUse)]
    thoughts = [each for each in blocks if isinstance(each, bodies.Thinking)]
    return pb.ChatMessage(
        role="assistant",
        content=_text(b for b in blocks if not isinstance(b, bodies.ToolUse | bodies.Thinking)),
        reasoning=paragraphs(
            t.thinking or signatures.reasoning_in(t.signature or "") for t in thoughts
        ),
        tool_calls=[pb.ToolCall(id=c.id, name=c.name, arguments=json_text(c.input)) for c in calls],
    )


def _turn(role: str, blocks: list[bodies.Block]) -> Iterator[pb.ChatMessage]:
    """Each result is a message of its own. Results come first, to follow their calls."""
    results = [each for each in blocks if isinstance(each, bodies.ToolResult)]
    for result in results:
        content = "Error: " * bool(result.is_error) + _text(result.content)
        yield pb.ChatMessage(role="tool", content=content, tool_call_id=result.tool_use_id)
    text = _text(each for each in blocks if not isinstance(each, bodies.ToolResult))
    if text or not results:
        yield pb.ChatMessage(role=role, content=text)


def _text(blocks: Iterable[bodies.Block]) -> str:
    return paragraphs(map(_text_of, blocks))


def _text_of(block: bodies.Block) -> str:
    match block:
        case bodies.Text():
            return block.text
        case bodies.Document(source=source):
            return paragraphs([block.title, block.context, source.data, _text(source.content)])
        case bodies.SearchResult():
            return paragraphs([f"{block.title} ({block.source})", _text(block.content)])
        case bodies.ToolReference():
            return f"The tool {block.tool_name} can be called."
    rule = "tool_use and thinking are the assistant's blocks, and tool_result is the user's"
    raise invalid("messages", rule)

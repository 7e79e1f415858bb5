"""Turns the completion routes' requests into ours."""

import json
from dataclasses import dataclass
from typing import Any, cast

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.chat.conversation import paragraphs
from octavo_scheduler.frontend.http.call import Call
from octavo_scheduler.frontend.http.openai import bodies
from octavo_scheduler.frontend.validation import checks

MAX_PROMPTS = 1024

_COMPLETION_TOKENS = 16  # OpenAI's default
_NEUTRAL = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
# A beam search ignores the seed, the temperature and the filters: every other single number.
_SAMPLING_ONLY = [
    each.name
    for each in pb.Sampling.DESCRIPTOR.fields
    if each.has_presence and each.name not in _NEUTRAL
]


@dataclass(frozen=True)
class CompletionCall(Call):
    """A call to either completion route."""

    stream_options: bodies.StreamOptions
    n: int
    # How many alternatives to show beside each token, or None for no logprobs.
    logprobs: int | None
    prompt_logprobs: int | None
    echo: bool = False


def chat_call(body: bodies.ChatBody) -> CompletionCall:
    request, names = _shared(body)
    if request.stopping.HasField("max_tokens") and request.stopping.max_tokens < 1:
        raise invalid("max_tokens", "must be at least 1")
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    logprobs = body.top_logprobs if body.logprobs else None
    _ask_for_logprobs(request, body, logprobs, "top_logprobs")
    request.chat.CopyFrom(chat_of(body))
    request.chat.echo = body.echo
    prompt_logprobs = body.prompt_logprobs
    if body.echo and body.logprobs and not body.stream and prompt_logprobs is None:
        request.prompt_logprobs, prompt_logprobs = True, logprobs
    return CompletionCall(
        [request], body.stream, names, body.stream_options, body.n, logprobs, prompt_logprobs
    )


def completion_call(body: bodies.CompletionBody) -> CompletionCall:
    shared, names = _shared(body)
    if not shared.stopping.HasField("max_tokens"):
        shared.stopping.max_tokens = max(_COMPLETION_TOKENS, body.min_tokens or 0)
    if shared.stopping.max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
        raise invalid("max_tokens", "may be 0 only with echo or prompt_logprobs")
    _ask_for_logprobs(shared, body, body.logprobs, "logprobs")
    shared.prompt_logprobs |= body.echo and (shared.logprobs or not shared.stopping.max_tokens)

    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts = cast(list[str | list[int]], [body.prompt] if is_one else body.prompt)
    # Each prompt gets a copy of the other fields, so their size counts once for each prompt.
    most = min(MAX_PROMPTS // max(1, body.n), checks.MAX_MESSAGE_BYTES // shared.ByteSize())
    checks.at_most("prompt", prompts, max(1, most), "prompts, with these options")
    requests = [
        pb.GenerateRequest(prompt=prompt)
        if isinstance(prompt, str)
        else pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt))
        for prompt in prompts
    ]
    for request in requests:
        request.MergeFrom(shared)
    names["top_logprobs"] = "logprobs"
    return CompletionCall(
        requests, body.stream, names, body.stream_options, body.n, body.logprobs,
        body.prompt_logprobs, body.echo,
    )  # fmt: skip


def generation_request(body: bodies.GenerationBody, max_tokens: int | None) -> pb.GenerateRequest:
    """The fields of every route. Those of `Sampling` have the same names in the body."""
    return pb.GenerateRequest(
        model=body.model,
        correlation_id=body.request_id,
        priority=body.priority,
        cache_salt=body.cache_salt,
        skip_special_tokens=body.skip_special_tokens,
        thinking_token_budget=body.thinking_token_budget,
        include_reasoning=body.include_reasoning,
        sampling={name: getattr(body, name) for name in pb.Sampling.DESCRIPTOR.fields_by_name},  # type: ignore[arg-type]
        stopping=pb.Stopping(
            max_tokens=max_tokens,
            min_tokens=body.min_tokens,
            stop=[body.stop] if body.stop and isinstance(body.stop, str) else body.stop,
            stop_token_ids=body.stop_token_ids,
            ignore_eos=body.ignore_eos,
            include_stop_str_in_output=body.include_stop_str_in_output,
        ),
    )


def set_json_style(request: pb.GenerateRequest, is_one_line: bool) -> None:
    """Sets JSON's whitespace style, but only on a request that already has a constraint."""
    if is_one_line and request.HasField("constraint"):
        request.constraint.disable_any_whitespace = True


def chat_of(body: bodies.ChatInput) -> pb.Chat:
    choice = body.tool_choice
    functions = [tool.function for tool in body.tools]
    if isinstance(choice, bodies.AllowedTools):
        functions = _allowed(functions, choice.allowed_tools)
        choice = choice.allowed_tools.mode
    return pb.Chat(
        messages=map(_message, body.messages),
        tools=map(tool_of, functions),
        tool_choice=tool_choice_of(choice if isinstance(choice, str) else choice.function),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort or "",
        template_kwargs_json=json_text(body.chat_template_kwargs or None),
        documents_json=json_text(body.documents or None),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


def tool_of(function: bodies.Function) -> pb.Tool:
    return pb.Tool(
        name=function.name,
        description=function.description,
        parameters=json_text(function.parameters),
        strict=function.strict,
    )


def tool_choice_of(choice: str | bodies.Function) -> pb.ToolChoice:
    if isinstance(choice, str):
        return pb.ToolChoice(mode=pb.ToolChoice.Mode.Value(f"MODE_{choice.upper()}"))
    return pb.ToolChoice(function=choice.name)


def text_of(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def json_text(value: Any) -> str:
    """Encodes a field that gRPC takes as JSON text, unless the caller already sent text."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _allowed(functions: list[bodies.Function], subset: bodies.ToolSubset) -> list[bodies.Function]:
    names = {tool.function.name for tool in subset.tools}
    if unknown := names - {function.name for function in functions}:
        raise invalid("tool_choice", f"allows {min(unknown)[:200]}, which is not among the tools")
    return [function for function in functions if function.name in names]


def _shared(body: bodies.Body) -> tuple[pb.GenerateRequest, dict[str, str]]:
    """The fields that both completion routes have, and the caller's names for some of them."""
    stated = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(stated) > 1:
        raise invalid("max_completion_tokens", "differs from max_tokens")
    names = {} if body.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
    request = generation_request(body, next(iter(stated), None))
    request.MergeFrom(
        pb.GenerateRequest(
            n=body.n,
            add_special_tokens=body.add_special_tokens,
            truncate_prompt_tokens=body.truncate_prompt_tokens,
            truncation_side=body.truncation_side,
            return_token_ids=body.return_token_ids,
            return_tokens_as_token_ids=body.return_tokens_as_token_ids,
        )
    )
    names |= constrain(request, body)
    is_one_line = body.disable_any_whitespace or body.structured_outputs.disable_any_whitespace
    set_json_style(request, is_one_line)
    if body.use_beam_search:
        request.beam.width = body.best_of or body.n
        request.beam.length_penalty = body.length_penalty
        request.beam.early_stopping = body.early_stopping
        neutral = [name for name, value in _NEUTRAL.items() if getattr(body, name) == value]
        for name in (*_SAMPLING_ONLY, *neutral):
            request.sampling.ClearField(name)  # type: ignore[arg-type]
        names["width"] = "best_of" if body.best_of else "n"
    return request, names


def constrain(
    request: pb.GenerateRequest | pb.TokenizeRequest, body: bodies.ConstraintFields
) -> dict[str, str]:
    """Sets the body's constraint, if it has one. Returns the caller's name for that field."""
    outputs = body.structured_outputs
    stated: dict[str, tuple[str, Any]] = {
        "structured_outputs.json": ("json_schema", outputs.json_),
        "structured_outputs.json_object": ("json_object", outputs.json_object or None),
        "structured_outputs.regex": ("regex", outputs.regex),
        "structured_outputs.choice": ("choice", outputs.choice),
        "structured_outputs.grammar": ("grammar", outputs.grammar),
        "guided_json": ("json_schema", body.guided_json),
        "guided_regex": ("regex", body.guided_regex),
        "guided_choice": ("choice", body.guided_choice or None),
        "guided_grammar": ("grammar", body.guided_grammar),
    }
    if (form := body.response_format) and form.type == "json_object":
        stated["response_format"] = "json_object", True
    elif form and form.type == "json_schema":
        if not form.json_schema:
            raise invalid("response_format", "of type json_schema needs a json_schema")
        stated["response_format"] = "json_schema", form.json_schema.described()
    if not (names := [name for name, (_, value) in stated.items() if value is not None]):
        return {}
    if len(names) > 1:
        raise invalid(names[0], f"cannot be used together with {names[1]}")
    kind, value = stated[names[0]]
    convert: dict[str, Any] = {"json_schema": json_text, "choice": lambda each: {"values": each}}
    own: dict[str, Any] = {kind: convert[kind](value) if kind in convert else value}
    request.constraint.CopyFrom(pb.Constraint(**own))
    return {kind: names[0]}


def _ask_for_logprobs(
    request: pb.GenerateRequest, body: bodies.Body, logprobs: int | None, name: str
) -> None:
    """gRPC has one count of alternatives for prompt and answer, so the writer trims the extras."""
    checks.in_range(name, logprobs or 0, 0, checks.MAX_TOP_LOGPROBS)
    checks.in_range("prompt_logprobs", body.prompt_logprobs or 0, 0, checks.MAX_TOP_LOGPROBS)
    if body.prompt_logprobs is not None and body.stream:
        raise invalid("prompt_logprobs", "cannot be streamed")
    request.logprob_token_ids.extend(body.logprob_token_ids)
    request.logprobs = logprobs is not None
    request.prompt_logprobs = body.prompt_logprobs is not None
    request.top_logprobs = max(logprobs or 0, body.prompt_logprobs or 0)


def _message(message: bodies.Message) -> pb.ChatMessage:
    if message.role == "function":
        raise invalid(
            "messages", "the role function is not supported: use tools, and the role tool"
        )
    if message.role != "assistant" and "content" not in message.model_fields_set:
        raise invalid("messages", "each needs a content, unless it is the assistant's")
    calls = [
        pb.ToolCall(id=c.id, name=c.function.name, arguments=json_text(c.function.arguments))
        for c in message.tool_calls
    ]
    return pb.ChatMessage(
        role=message.role,
        content=paragraphs([text_of(message.content), message.refusal]),
        name=message.name,
        reasoning=message.reasoning_content or message.reasoning,
        tool_calls=calls,
        tool_call_id=message.tool_call_id,
    )

"""Builds protobuf requests from a prompt or messages, and keyword options."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from octavo.errors import invalid
from octavo_common import slips
from octavo_common.protos import generation_pb2 as pb

Prompt = str | Sequence[int]


class Message(TypedDict):
    """One message of a chat."""

    role: str
    content: str
    name: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[Sequence[Mapping[str, Any]]]  # each has id, name and arguments
    tool_call_id: NotRequired[str]


Conversation = str | Sequence[Message] | Sequence[Mapping[str, Any]]  # a string is one user message


class Options(TypedDict, total=False):
    """A request's options, which generation.proto describes. None leaves an option unset."""

    model: str | None
    n: int | None
    max_tokens: int | None
    fit_max_tokens: bool | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    beam_width: int | None
    length_penalty: float | None
    early_stopping: bool | None
    logprobs: bool | None
    prompt_logprobs: bool | None
    top_logprobs: int | None
    priority: int | None
    cache_salt: str | None
    correlation_id: str | None
    allowed_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: str | None
    return_token_ids: bool | None
    return_tokens_as_token_ids: bool | None
    logprob_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    thinking_token_budget: int | None
    include_reasoning: bool | None
    # At most one constraint.
    json_schema: Mapping[str, Any] | str | type | None  # a class is one of pydantic's models
    json_object: bool | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    disable_any_whitespace: bool | None  # for JSON
    # Only for a chat.
    tools: Sequence[Mapping[str, Any]] | None  # each has name, description, parameters and strict
    tool_choice: str | Mapping[str, Any] | None  # "auto", "none", "required", or a tool's name
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    echo: bool | None
    drop_oldest_messages: bool | None
    documents: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None


# The path of each option that is a nested field of GenerateRequest. The rest are top-level fields.
_PATHS = {
    **{name: ("sampling", name) for name in pb.Sampling.DESCRIPTOR.fields_by_name},
    **{name: ("stopping", name) for name in pb.Stopping.DESCRIPTOR.fields_by_name},
    **{name: ("constraint", name) for name in pb.Constraint.DESCRIPTOR.fields_by_name},
    **{name: ("chat", name) for name in pb.Chat.DESCRIPTOR.fields_by_name},
    "beam_width": ("beam", "width"),
    "length_penalty": ("beam", "length_penalty"),
    "early_stopping": ("beam", "early_stopping"),
    "documents": ("chat", "documents_json"),
    "chat_template_kwargs": ("chat", "template_kwargs_json"),
}
_CONSTRAINTS = {field.name for field in pb.Constraint.DESCRIPTOR.oneofs_by_name["kind"].fields}
_MESSAGE_KEYS = (*Message.__annotations__, "reasoning_content")
_CALL_KEYS = tuple(pb.ToolCall.DESCRIPTOR.fields_by_name)


def for_prompt(prompt: Prompt, options: Mapping[str, Any]) -> pb.GenerateRequest:
    """Builds a request to complete a string or a list of token ids."""
    for_a_chat = [name for name in options if _PATHS.get(name, ("",))[0] == "chat"]
    for name in filter(options.get, for_a_chat):
        raise invalid(name, "is only for a chat")
    request = _with_options({**options, **dict.fromkeys(for_a_chat)})
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Mapping):
        raise invalid("prompt", "must be a string or a list of token ids")
    path = ("prompt",) if isinstance(prompt, str) else ("token_ids", "ids")
    _merge(request, "prompt", path, prompt)
    return request


def for_chat(messages: Conversation, options: Mapping[str, Any]) -> pb.GenerateRequest:
    """Builds a request to answer a conversation."""
    request = _with_options(_with_allowed_tools(options))
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    _merge(request, "messages", ("chat", "messages"), messages)
    return request


def for_tokenizing(text: Conversation, options: Mapping[str, Any]) -> pb.TokenizeRequest:
    """Builds a request to tokenize a string, or messages with the chat template applied."""
    whole = for_prompt(text, options) if isinstance(text, str) else for_chat(text, options)
    shared = pb.TokenizeRequest.DESCRIPTOR.fields_by_name
    return pb.TokenizeRequest(**{f.name: v for f, v in whole.ListFields() if f.name in shared})


def for_detokenizing(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    if isinstance(token_ids, str):
        raise invalid("token_ids", "must be a list of token ids")
    return pb.DetokenizeRequest(token_ids=for_prompt(token_ids, {}).token_ids.ids)


def _with_options(options: Mapping[str, Any]) -> pb.GenerateRequest:
    """Builds a request that has its options set, and no input yet."""
    request = pb.GenerateRequest()
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise invalid(name, "is not an option")
        if name in ("logprobs", "prompt_logprobs") and value not in (None, True, False):
            raise invalid(name, "is true or false; top_logprobs takes the number of alternatives")
        if value is None or (name == "json_object" and not value):
            continue
        path = _PATHS.get(name, (name,))
        if name == "chat_template_kwargs" and _fits_a_struct(value):  # older servers need this
            path = "chat", "template_kwargs"
        if name in _CONSTRAINTS and (other := request.constraint.WhichOneof("kind")):
            raise invalid(name, f"cannot be used together with {other}")
        _merge(request, name, path, value)
    if not request.constraint.WhichOneof("kind"):  # a style for JSON asks for no constraint
        request.ClearField("constraint")
    return request


def _with_allowed_tools(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turns OpenAI's `tool_choice` of type `allowed_tools` into a shorter list of tools."""
    choice = options.get("tool_choice")
    if not isinstance(choice, Mapping) or choice.get("type") != "allowed_tools":
        return options
    try:
        subset = choice.get("allowed_tools", choice)
        mode = subset.get("mode", "auto")
        names = {_flat(tool, "")["name"] for tool in subset["tools"]}
        tools = [(_flat(tool, "")["name"], tool) for tool in options.get("tools") or ()]
    except (TypeError, KeyError, AttributeError) as error:
        raise invalid("tool_choice", "needs a list of tools, each with a name") from error
    if mode not in ("auto", "required"):
        raise invalid("tool_choice", 'needs a mode of "auto" or "required"')
    if unknown := names - {name for name, _ in tools}:
        raise invalid("tool_choice", f"allows {unknown.pop()}, which is not among the tools")
    allowed = [tool for name, tool in tools if name in names]
    return {**options, "tools": allowed, "tool_choice": mode}


def _fits_a_struct(variables: Any) -> bool:
    """Whether a Struct would carry the variables unchanged. It changes numbers and mappings."""
    return isinstance(variables, Mapping) and all(
        isinstance(name, str) and isinstance(each, bool | str) for name, each in variables.items()
    )


def _merge(request: pb.GenerateRequest, name: str, path: tuple[str, ...], value: Any) -> None:
    """Sets the field at `path` to `value`. An error calls the field `name`, as the caller does."""
    try:
        value = convert(value) if (convert := _CONVERSIONS.get(path[-1])) else value
        for field in reversed(path):
            value = {field: value}
        request.MergeFrom(pb.GenerateRequest(**value))
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise invalid(name, f"has a value of the wrong kind ({error})") from error


# Functions that convert an option's value to its field's, keyed by the field's name.
# Tools and calls may also be in OpenAI's shape.


def _json_text(value: Any) -> str:
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=dict)


def _flat(item: Mapping[str, Any], json_field: str) -> dict[str, Any]:
    fields = {**item, **item.get("function", {})}
    if fields.get(json_field) is not None:
        fields[json_field] = _json_text(fields[json_field])
    return {name: value for name, value in fields.items() if name not in ("type", "function")}


def _message(message: Any) -> dict[str, Any]:
    fields = _known(message, _MESSAGE_KEYS) if isinstance(message, Mapping) else {}
    if others := [key for key in sorted(slips.OTHER_CONTENT) if fields and message.get(key)]:
        raise invalid("messages", f"{others[0]} is not supported: use content or tool_calls")
    if not isinstance(fields.get("content"), str) and not fields.get("tool_calls"):
        raise invalid("messages", "each needs a role, and a content that is a string")
    if reasoning := fields.pop("reasoning_content", None):
        fields["reasoning"] = reasoning
    calls = [_flat(call, "arguments") for call in fields.get("tool_calls") or ()]
    return fields | {"tool_calls": [_known(call, _CALL_KEYS) for call in calls]}


def _known(item: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Drops the caller's own keys from a message or a call. Refuses a misspelling of `names`."""
    for key, value in item.items():
        if key not in names and value not in (None, []) and (meant := slips.meant(key, names)):
            raise invalid("messages", f"{key} is not supported; did you mean {meant}?")
    return {key: value for key, value in item.items() if key in names}


def _tool_choice(choice: Any) -> dict[str, Any]:
    if choice in ("auto", "none", "required"):
        return {"mode": f"MODE_{choice.upper()}"}
    return {"function": choice if isinstance(choice, str) else _flat(choice, "").get("name", "")}


def _strings(values: Any) -> Any:
    if isinstance(values, str):
        raise TypeError("it must be a list of strings")
    return values


def _logit_bias(biases: Any) -> dict[Any, Any]:
    """Converts the keys to token ids, since JSON's keys are strings."""
    return {int(k) if re.fullmatch("[0-9]{1,10}", str(k)) else k: v for k, v in biases.items()}


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "stop": lambda stop: [stop] if isinstance(stop, str) else stop,
    "logit_bias": _logit_bias,
    "json_schema": _json_text,
    "choice": lambda values: {"values": _strings(values)},
    "bad_words": _strings,
    "messages": lambda messages: list(map(_message, messages)),
    "tools": lambda tools: [_flat(tool, "parameters") for tool in tools],
    "tool_choice": _tool_choice,
    "documents_json": _json_text,
    "template_kwargs_json": _json_text,
    "template_kwargs": dict,
}

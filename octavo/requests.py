"""Builds protobuf requests from a prompt or messages, and keyword options."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from octavo.errors import invalid
from octavo_common.protos import generation_pb2 as pb

Prompt = str | Sequence[int]


class Message(TypedDict):
    """One message of a chat."""

    role: str
    content: str


Conversation = str | Sequence[Message] | Sequence[Mapping[str, str]]  # a string is one user message


class Options(TypedDict, total=False):
    """A request's options, which generation.proto describes. None leaves an option unset."""

    model: str | None
    n: int | None
    max_tokens: int | None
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
    chat_template_kwargs: Mapping[str, Any] | None


# The path of each option that is a nested field of GenerateRequest. The rest are top-level fields.
_PATHS = {
    **{name: ("sampling", name) for name in pb.Sampling.DESCRIPTOR.fields_by_name},
    **{name: ("stopping", name) for name in pb.Stopping.DESCRIPTOR.fields_by_name},
    "beam_width": ("beam", "width"),
    "length_penalty": ("beam", "length_penalty"),
    "early_stopping": ("beam", "early_stopping"),
    "chat_template_kwargs": ("chat", "template_kwargs"),
}


def for_prompt(prompt: Prompt, options: Mapping[str, Any]) -> pb.GenerateRequest:
    """Builds a request to complete a string or a list of token ids."""
    if options.get("chat_template_kwargs"):
        raise invalid("chat_template_kwargs", "is only for a chat")
    request = _with_options({**options, "chat_template_kwargs": None})
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Mapping):
        raise invalid("prompt", "must be a string or a list of token ids")
    path = ("prompt",) if isinstance(prompt, str) else ("token_ids", "ids")
    _merge(request, "prompt", path, prompt)
    return request


def for_chat(messages: Conversation, options: Mapping[str, Any]) -> pb.GenerateRequest:
    """Builds a request to answer a conversation."""
    request = _with_options(options)
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    for message in messages if isinstance(messages, Sequence) else ():
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise invalid("messages", "each needs a role, and a content that is a string")
    _merge(request, "messages", ("chat", "messages"), messages)
    return request


def for_tokenizing(text: Conversation) -> pb.TokenizeRequest:
    """Builds a request to tokenize a plain string, or messages with the chat template applied."""
    if isinstance(text, str):
        return pb.TokenizeRequest(prompt=for_prompt(text, {}).prompt)
    return pb.TokenizeRequest(chat=for_chat(text, {}).chat)


def _with_options(options: Mapping[str, Any]) -> pb.GenerateRequest:
    """Builds a request that has its options set, and no input yet."""
    request = pb.GenerateRequest()
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise invalid(name, "is not an option")
        if name == "stop" and isinstance(value, str):
            value = [value]
        elif name == "logit_bias" and isinstance(value, Mapping):  # JSON's keys are strings
            value = {
                int(k) if re.fullmatch("[0-9]{1,10}", str(k)) else k: bias
                for k, bias in value.items()
            }
        elif name in ("logprobs", "prompt_logprobs") and value not in (None, True, False):
            raise invalid(name, "is true or false; top_logprobs takes the number of alternatives")
        if value is not None:
            _merge(request, name, _PATHS.get(name, (name,)), value)
    return request


def _merge(request: pb.GenerateRequest, name: str, path: tuple[str, ...], value: Any) -> None:
    """Sets the field at `path` to `value`. An error calls the field `name`, as the caller does."""
    for field in reversed(path):
        value = {field: value}
    try:
        request.MergeFrom(pb.GenerateRequest(**value))
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise invalid(name, f"has a value of the wrong kind ({error})") from error

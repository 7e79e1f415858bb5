"""Turns OpenAI's requests into ours."""

from dataclasses import dataclass
from typing import cast

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError, invalid
from octavo_scheduler.frontend.openai.bodies import Body, ChatBody, CompletionBody, StreamOptions
from octavo_scheduler.frontend.validation import checks

MAX_PROMPTS = 1024

_COMPLETION_TOKENS = 16  # OpenAI's default
_OPENAI_NAMES = {
    "token_ids": "prompt",
    "chat": "messages",
    "template_kwargs": "chat_template_kwargs",
    "correlation_id": "X-Request-Id",
}


@dataclass(frozen=True)
class Call:
    """One HTTP call: a gRPC request for each of its prompts, and the form of its reply."""

    requests: list[pb.GenerateRequest]
    is_chat: bool
    n: int
    stream: bool
    stream_options: StreamOptions
    logprobs: bool
    echo: bool
    field_names: dict[str, str]  # the caller's names, where they differ from gRPC's

    def with_callers_names(self, error: RequestError) -> RequestError:
        """The same error, naming the field as the caller did."""
        name = error.field.rpartition(".")[2]
        return RequestError(error.reason, error.message, self.field_names.get(name, name))


def translate(body: Body, correlation_id: str) -> Call:
    shared = _shared(body)
    shared.correlation_id = correlation_id
    names = dict(_OPENAI_NAMES)
    if body.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    if isinstance(body, ChatBody):
        requests = [_chat(body, shared)]
    else:
        assert isinstance(body, CompletionBody)
        requests = _completions(body, shared)
        names["top_logprobs"] = "logprobs"
    return Call(
        requests=requests,
        is_chat=isinstance(body, ChatBody),
        n=body.n,
        stream=body.stream,
        stream_options=body.stream_options,
        logprobs=requests[0].logprobs,
        echo=isinstance(body, CompletionBody) and body.echo,
        field_names=names,
    )


def _shared(body: Body) -> pb.GenerateRequest:
    """The fields that both routes have. Those of `Sampling` have the same names in the body."""
    stated = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(stated) > 1:
        raise invalid("max_completion_tokens", "differs from max_tokens")
    return pb.GenerateRequest(
        model=body.model,
        n=body.n,
        priority=body.priority,
        cache_salt=body.cache_salt,
        sampling={name: getattr(body, name) for name in pb.Sampling.DESCRIPTOR.fields_by_name},  # type: ignore[arg-type]
        stopping=pb.Stopping(
            max_tokens=next(iter(stated), None),
            min_tokens=body.min_tokens,
            stop=[body.stop] if body.stop and isinstance(body.stop, str) else body.stop,
            stop_token_ids=body.stop_token_ids,
            ignore_eos=body.ignore_eos,
        ),
    )


def _chat(body: ChatBody, request: pb.GenerateRequest) -> pb.GenerateRequest:
    request.logprobs = body.logprobs
    request.top_logprobs = body.top_logprobs
    if request.stopping.HasField("max_tokens") and request.stopping.max_tokens < 1:
        raise invalid("max_tokens", "must be at least 1")
    request.chat.SetInParent()
    for message in body.messages:
        if message.role in ("tool", "function"):
            raise invalid("messages", f"the role {message.role} is not supported")
        if message.role != "assistant" and "content" not in message.model_fields_set:
            raise invalid("messages", "each needs a content, unless it is the assistant's")
        parts = message.content
        request.chat.messages.add(
            role="system" if message.role == "developer" else message.role,
            content=parts if isinstance(parts, str) else "\n".join(part.text for part in parts),
        )
    try:
        request.chat.template_kwargs.update(body.chat_template_kwargs)
        pb.Chat.FromString(request.chat.SerializeToString())  # protobuf limits nesting
    except Exception as error:
        raise invalid("chat_template_kwargs", "is too deep, or a number is too large") from error
    return request


def _completions(body: CompletionBody, shared: pb.GenerateRequest) -> list[pb.GenerateRequest]:
    if body.best_of not in (None, body.n):
        raise invalid("best_of", "is not supported, unless it equals n")
    if not shared.stopping.HasField("max_tokens"):
        shared.stopping.max_tokens = max(_COMPLETION_TOKENS, body.min_tokens)
    if shared.stopping.max_tokens == 0 and not body.echo:
        raise invalid("max_tokens", "may be 0 only with echo")
    shared.logprobs = body.logprobs is not None
    shared.top_logprobs = body.logprobs or 0
    shared.prompt_logprobs = body.echo and (shared.logprobs or not shared.stopping.max_tokens)

    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts = cast(list[str | list[int]], [body.prompt] if is_one else body.prompt)
    # Each prompt gets a copy of the other fields, so their size counts once for each.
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
    return requests

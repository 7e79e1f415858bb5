"""An HTTP call that generates, once it has been translated into gRPC's requests."""

from dataclasses import dataclass, field
from typing import Any, Literal

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.openai.bodies import StreamOptions

_OPENAI_NAMES = {
    "token_ids": "prompt",
    "chat": "messages",
    "template_kwargs": "chat_template_kwargs",
    "template_kwargs_json": "chat_template_kwargs",
    "documents_json": "documents",
    "correlation_id": "X-Request-Id",
    "beam": "use_beam_search",
    "width": "best_of",
}


@dataclass(frozen=True)
class Call:
    """A gRPC request for each of a call's prompts, and the form of its reply."""

    requests: list[pb.GenerateRequest]
    route: Literal["completions", "chat", "responses"]
    stream: bool
    stream_options: StreamOptions
    field_names: dict[str, str]  # the caller's names, where they are particular to this call
    n: int = 1
    # How many alternatives to show beside each token, or None for no logprobs.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    repeated: dict[str, Any] = field(default_factory=dict)  # the settings that the reply repeats


def with_callers_names(error: RequestError, names: dict[str, str]) -> RequestError:
    """The same error, naming the field as the caller did."""
    name = error.field.rpartition(".")[2]
    return RequestError(error.reason, error.message, (_OPENAI_NAMES | names).get(name, name))

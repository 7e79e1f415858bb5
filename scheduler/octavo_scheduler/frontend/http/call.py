"""An HTTP call that generates, once it has been translated into gRPC's requests."""

from dataclasses import dataclass

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError

_HTTP_NAMES = {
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
    """A gRPC request for each of a call's prompts. Each API adds what its writer needs."""

    requests: list[pb.GenerateRequest]
    stream: bool
    field_names: dict[str, str]  # the caller's names, where they are particular to this call


def with_callers_names(error: RequestError, names: dict[str, str]) -> RequestError:
    """The same error, naming the field as the caller did."""
    name = error.field.rpartition(".")[2]
    field = (_HTTP_NAMES | names).get(name, name)
    return RequestError(error.reason, error.message, field, error.numbers)

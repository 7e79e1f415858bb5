"""The bodies of /tokenize and /detokenize, which are vLLM's."""

from typing import NamedTuple

from pydantic import Field

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.http.body.strict import Ids, Strict
from octavo_scheduler.frontend.http.openai import bodies, requests
from octavo_scheduler.frontend.validation.checks import MAX_MESSAGES


class TokenizeBody(bodies.ChatInput, bodies.ConstraintFields):
    """A prompt, or a chat."""

    model: str = ""
    prompt: str | None = None
    messages: list[bodies.Message] = Field([], fail_fast=True, max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Strict):
    """Token ids."""

    model: str = ""
    tokens: Ids


class TokenizeCall(NamedTuple):
    """Our request, and whether the reply is to spell each token."""

    request: pb.TokenizeRequest
    returns_pieces: bool
    field_names: dict[str, str]  # the caller's name for each of our fields


def tokenize_call(body: TokenizeBody) -> TokenizeCall:
    if (body.prompt is None) == (not body.messages):
        raise invalid("prompt", "give either prompt or messages")
    request = pb.TokenizeRequest(model=body.model, add_special_tokens=body.add_special_tokens)
    if body.prompt is None:
        request.chat.CopyFrom(requests.chat_of(body))
    else:
        request.prompt = body.prompt
    return TokenizeCall(request, body.return_token_strs, requests.constrain(request, body))


def detokenize_request(body: DetokenizeBody) -> pb.DetokenizeRequest:
    return pb.DetokenizeRequest(model=body.model, token_ids=body.tokens)

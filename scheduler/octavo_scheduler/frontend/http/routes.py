"""The routes under /v1, and vLLM's two for tokens."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from octavo_scheduler.access.keys import Scope
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.engine_client import EngineClient
from octavo_scheduler.frontend.http.anthropic import request as anthropic
from octavo_scheduler.frontend.http.anthropic.bodies import CountTokensBody, MessagesBody
from octavo_scheduler.frontend.http.anthropic.writer import MessageWriter
from octavo_scheduler.frontend.http.body import parsing
from octavo_scheduler.frontend.http.body.strict import Strict
from octavo_scheduler.frontend.http.call import Call, with_callers_names
from octavo_scheduler.frontend.http.errors import call_info
from octavo_scheduler.frontend.http.openai import bodies, requests, tokenizing, writers
from octavo_scheduler.frontend.http.reply import json_pieces
from octavo_scheduler.frontend.http.reply.generation import GeneratedReply, WriterType
from octavo_scheduler.frontend.http.responses.request import ResponsesBody, responses_call
from octavo_scheduler.frontend.http.responses.writer import ResponseWriter
from octavo_scheduler.frontend.request import REQUEST_ID_HEADER
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.frontend.validation.validator import Validator
from octavo_scheduler.teams import Team


class _Post(NamedTuple):
    """A route's body, the function that translates the body, and the writer of its answers."""

    body: type[Strict]
    translate: Callable[[Any], Any]
    writer: WriterType | None = None  # for a route that generates


_POSTS = {
    "/v1/completions": _Post(
        bodies.CompletionBody, requests.completion_call, writers.CompletionWriter
    ),
    "/v1/chat/completions": _Post(bodies.ChatBody, requests.chat_call, writers.ChatWriter),
    "/v1/responses": _Post(ResponsesBody, responses_call, ResponseWriter),
    "/v1/messages": _Post(MessagesBody, anthropic.messages_call, MessageWriter),
    "/v1/messages/count_tokens": _Post(CountTokensBody, anthropic.count_tokens_request),
    "/tokenize": _Post(tokenizing.TokenizeBody, tokenizing.tokenize_call),
    "/detokenize": _Post(tokenizing.DetokenizeBody, tokenizing.detokenize_request),
}


def add_routes(app: FastAPI, engine: EngineClient, validator: Validator) -> None:
    started = int(time.time())
    started_at = datetime.fromtimestamp(started, UTC).isoformat()

    def check_key(request: Request) -> Team:
        sent = (request.headers.get(name, "") for name in ("authorization", "x-api-key"))
        team = request.scope["team"] = engine.keys.check(Scope.API, request.scope["path"], *sent)
        return team

    def describe_model(name: str) -> dict[str, Any]:
        served = {"id": name, "object": "model", "created": started, "owned_by": "octavo"}
        served |= {"root": engine.config.model, "max_model_len": engine.max_model_len}
        served |= {"type": "model", "display_name": name, "created_at": started_at}  # Anthropic's
        adapter = engine.adapters.get(name)
        return served | {"root": adapter.source, "parent": engine.model.name} if adapter else served

    @app.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        names = validator.names_for(check_key(request))
        return {"object": "list", "data": list(map(describe_model, names))}

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str, request: Request) -> dict[str, Any]:
        validator.check_model(model, check_key(request))
        return describe_model(model or engine.model.name)

    async def translated(request: Request) -> Any:
        team = check_key(request)
        post = _POSTS[request.scope["route"].path]
        return await parsing.parse(post.body, post.translate, await _read(request), team.name)

    async def complete(request: Request) -> Response:
        call: Call = await translated(request)
        for each in call.requests:
            each.correlation_id = request.headers.get(REQUEST_ID_HEADER, each.correlation_id)
        writer = _POSTS[request.scope["route"].path].writer
        assert writer
        return GeneratedReply(engine, validator, call, writer, call_info(request))

    async def tokenize(request: Request) -> Response:
        call: tokenizing.TokenizeCall = await translated(request)
        with _naming_fields(call.field_names):
            ids = await validator.tokenize(call.request, request.scope["team"])
        piece = engine.model.tokenizer.vocabulary.piece
        reply = {"count": len(ids), "max_model_len": engine.max_model_len, "tokens": ids}
        return _json(reply | {"token_strs": list(map(piece, ids)) if call.returns_pieces else None})

    async def count_tokens(request: Request) -> Response:
        message = await translated(request)
        with _naming_fields(anthropic.FIELD_NAMES):
            ids = await validator.tokenize(message, request.scope["team"])
        return _json({"input_tokens": len(ids)})

    async def detokenize(request: Request) -> Response:
        message = await translated(request)
        with _naming_fields({"token_ids": "tokens"}):
            return _json({"prompt": await validator.detokenize(message, request.scope["team"])})

    handlers = {"/tokenize": tokenize, "/detokenize": detokenize}
    handlers["/v1/messages/count_tokens"] = count_tokens
    for path, post in _POSTS.items():
        content = {
            "application/json": {"schema": {"$ref": f"#/components/schemas/{post.body.__name__}"}}
        }
        extra = {"requestBody": {"required": True, "content": content}}
        app.post(path, openapi_extra=extra)(handlers.get(path, complete))

    @app.get("/openapi.json", include_in_schema=False)
    async def describe_api(request: Request) -> Any:
        check_key(request)
        return _with_body_schemas(app.openapi())


@contextmanager
def _naming_fields(names: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise with_callers_names(error, names) from None


def _json(reply: dict[str, Any]) -> Response:
    """FastAPI's own encoder would walk each token in Python."""
    return Response(json_pieces.encode(reply), media_type="application/json")


async def _read(request: Request) -> bytes:
    """Reads the body, up to the limit. FastAPI would read any amount, before the key is checked."""
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > checks.MAX_MESSAGE_BYTES:
            message = f"the body has over {checks.MAX_MESSAGE_BYTES} bytes"
            raise RequestError(Reason.MESSAGE_TOO_LARGE, message)
    return bytes(data)


def _with_body_schemas(document: dict[str, Any]) -> dict[str, Any]:
    """Adds the bodies to the OpenAPI document. FastAPI omits bodies that it does not parse."""
    kinds = [(post.body, "validation") for post in _POSTS.values()]
    _, schemas = models_json_schema(kinds, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    document["components"]["schemas"] |= schemas["$defs"]
    return document

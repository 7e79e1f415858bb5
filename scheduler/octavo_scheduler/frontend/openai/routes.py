"""The routes under /v1."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.auth import Keys, Scope
from octavo_scheduler.frontend.engine_client import EngineClient
from octavo_scheduler.frontend.http.errors import call_info
from octavo_scheduler.frontend.openai import bodies, parsing
from octavo_scheduler.frontend.openai.response import CompletionResponse
from octavo_scheduler.frontend.request import REQUEST_ID_HEADER
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.frontend.validation.validator import Validator

_BODIES: dict[str, type[bodies.Body]] = {
    "/v1/completions": bodies.CompletionBody,
    "/v1/chat/completions": bodies.ChatBody,
}


def add_routes(app: FastAPI, engine: EngineClient, validator: Validator, keys: Keys) -> None:
    started = int(time.time())

    def check_key(request: Request) -> None:
        keys.check(Scope.API, request.headers.get("authorization", ""))

    def describe_model(name: str) -> dict[str, Any]:
        served = {"id": name, "object": "model", "created": started, "owned_by": "octavo"}
        return served | {"root": engine.config.model, "max_model_len": engine.max_model_len}

    @app.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        check_key(request)
        return {"object": "list", "data": list(map(describe_model, engine.config.served_names))}

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str, request: Request) -> dict[str, Any]:
        check_key(request)
        validator.check_model(model)
        return describe_model(model or engine.model.name)

    async def complete(request: Request) -> Response:
        check_key(request)
        kind = _BODIES[request.scope["route"].path]
        correlation_id = request.headers.get(REQUEST_ID_HEADER, "")
        call = await parsing.parse(kind, await _read(request), correlation_id)
        return CompletionResponse(engine, validator, call, call_info(request))

    for path, kind in _BODIES.items():
        content = {
            "application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}
        }
        extra = {"requestBody": {"required": True, "content": content}}
        app.post(path, openapi_extra=extra)(complete)

    @app.get("/openapi.json", include_in_schema=False)
    async def describe_api(request: Request) -> Any:
        check_key(request)
        return _with_body_schemas(app.openapi())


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
    """Adds the bodies to the OpenAPI document. FastAPI does not parse them, so it lacks them."""
    kinds = [(kind, "validation") for kind in _BODIES.values()]
    _, schemas = models_json_schema(kinds, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    document["components"]["schemas"] |= schemas["$defs"]
    return document

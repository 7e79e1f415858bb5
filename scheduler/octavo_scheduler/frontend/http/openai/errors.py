"""Our errors in OpenAI's shape."""

from typing import Any

from octavo_scheduler.errors import RequestError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def body(error: RequestError, status: int) -> dict[str, Any]:
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    details = {"message": str(error), "type": kind, "param": error.field or None}
    return {"error": details | {"code": error.reason.name}}

"""Our errors in Anthropic's shape."""

from typing import Any

from octavo_scheduler.errors import Reason, RequestError

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def body(error: RequestError, status: int) -> dict[str, Any]:
    message = str(error)
    if (
        error.reason is Reason.CONTEXT_LENGTH_EXCEEDED
    ):  # agents shorten their history on these words
        counts = [error.numbers.get(name) for name in ("prompt_tokens", "max_model_len")]
        sizes = ": {} tokens > {} maximum".format(*counts) if all(counts) else ""
        message = f"prompt is too long{sizes}. {message}"
    fields: dict[str, Any] = {"type": _TYPES.get(status, "api_error"), "message": message}
    if error.field == "thread":  # this code makes Anthropic's tool runner drop its thread
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields | {"code": error.reason.name}}

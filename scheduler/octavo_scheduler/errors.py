"""Why a request fails. Each API turns these into its own statuses."""

import enum


class Reason(enum.Enum):
    INVALID_FIELD = enum.auto()
    UNKNOWN_FIELD = enum.auto()
    CONTEXT_LENGTH_EXCEEDED = enum.auto()
    MODEL_NOT_FOUND = enum.auto()
    WORKER_NOT_FOUND = enum.auto()
    UNKNOWN_ROUTE = enum.auto()
    MESSAGE_TOO_LARGE = enum.auto()
    BAD_KEY = enum.auto()
    QUEUE_FULL = enum.auto()
    NO_WORKERS = enum.auto()
    SHUTTING_DOWN = enum.auto()
    CRASHES_WORKERS = enum.auto()
    NON_FINITE_LOGITS = enum.auto()


class RequestError(Exception):
    def __init__(self, reason: Reason, message: str, field: str = "") -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.reason, self.message, self.field = reason, message, field


def invalid(field: str, message: str) -> RequestError:
    return RequestError(Reason.INVALID_FIELD, message, field)

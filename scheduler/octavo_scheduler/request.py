"""A request that has passed validation."""

from dataclasses import dataclass, replace

from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.params import Params


@dataclass(frozen=True)
class Request:
    key: str  # made here, never by the caller
    correlation_id: str
    input_field: str  # which one the prompt came from, for errors
    prompt: list[int]
    params: Params
    max_tokens_is_stated: bool
    stop_strings: tuple[str, ...]

    def fitted_to(self, max_len: int, holder: str = "the context holds") -> "Request":
        """Cuts an unset `max_tokens` to the room that there is, and refuses what cannot fit."""
        length, params = len(self.prompt), self.params
        room = max_len - length
        if room < min(1, params.max_tokens):
            message = f"has {length} tokens, and {holder} {max_len}, the answer included"
            raise RequestError(Reason.CONTEXT_LENGTH_EXCEEDED, message, self.input_field)
        field, wanted = (
            ("stopping.max_tokens", params.max_tokens)
            if self.max_tokens_is_stated
            else ("stopping.min_tokens", params.min_tokens)
        )
        if wanted > room:
            message = (
                f"{wanted} tokens after a prompt of {length} make {length + wanted}, "
                f"and {holder} {max_len}"
            )
            raise RequestError(Reason.CONTEXT_LENGTH_EXCEEDED, message, field)
        return replace(self, params=replace(params, max_tokens=min(params.max_tokens, room)))

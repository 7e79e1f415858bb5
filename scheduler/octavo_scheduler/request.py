"""A request that has passed validation, as the scheduler receives it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from octavo_scheduler.errors import RequestError, context_exceeded, invalid
from octavo_scheduler.grammar.messages import Continuation
from octavo_scheduler.params import Params


class History(NamedTuple):
    """What an unfinished choice of a broken stream had delivered."""

    choice: int
    tokens: Sequence[int]
    continuation: Continuation | None = None  # what its grammar allows next; the engine finds it


class Resumption(NamedTuple):
    """How a request goes on from a broken stream."""

    weights: str  # the id of the weights that the stream began with
    age: float  # seconds since the first arrival, so that it keeps its place in the queue
    histories: list[History]  # of the unfinished choices; empty if it starts again


@dataclass(frozen=True)
class Request:
    """A prompt as token ids, and its settings. It holds no text."""

    id: str  # made by the front end, never by the caller
    arrival: float  # on the monotonic clock, which all of a host's processes share
    prompt: "array[int]"
    prompt_hashes: list[bytes]  # of its full blocks; computed by the front end to spare the core
    params: Params
    # These two let an error name the right field.
    input_field: str
    max_tokens_is_stated: bool
    adapter_name: str = ""
    resumption: Resumption | None = None
    # The front end's number for each choice. It may reuse one after the request's `Ended`.
    streams: Sequence[int] = ()

    @property
    def histories(self) -> list[History]:
        return self.resumption.histories if self.resumption else []

    @property
    def num_input_tokens(self) -> int:
        """The tokens to compute before it generates any."""
        return len(self.prompt) + sum(len(each.tokens) for each in self.histories)

    def fitted_to(self, max_model_len: int, max_cached_len: int | None = None) -> "Request":
        """Cuts an unset `max_tokens` to fit, and refuses a request that cannot fit.

        `max_cached_len` is what a KV cache holds for each of the request's sequences.
        """
        max_len = max_model_len
        limit = f"the context holds {max_len}"
        if max_cached_len == 0 and (width := self.params.width) > 1:  # as with recurrent states
            reason = f"no worker's KV cache has room for {width} sequences, however short"
            raise invalid("beam" if self.params.beam else "n", f"{reason}: ask for fewer")
        if max_cached_len is not None and max_cached_len < max_len:
            max_len = max_cached_len
            limit = (
                f"for each of {self.params.width} sequences the largest KV cache holds {max_len}"
            )
        params = self.params
        length = len(self.prompt)
        room = max_len - length
        if room < min(1, params.max_tokens):
            raise prompt_too_long(self.input_field, length, max_len, limit)
        field, wanted = (
            ("stopping.max_tokens", params.max_tokens)
            if self.max_tokens_is_stated
            else ("stopping.min_tokens", params.min_tokens)
        )
        if (resumed := max((len(h.tokens) + 1 for h in self.histories), default=0)) > wanted:
            field, wanted = "resume", resumed
        if wanted > room:
            message = (
                f"{wanted} tokens after a prompt of {length} make {length + wanted}, and {limit}"
            )
            raise context_exceeded(field, message, max_len, prompt_tokens=length, max_tokens=wanted)
        if params.max_tokens <= room:
            return self
        return replace(self, params=replace(params, max_tokens=room))


def prompt_too_long(field: str, length: int, max_model_len: int, limit: str = "") -> RequestError:
    limit = limit or f"the context holds {max_model_len}"
    message = f"has {length} tokens, and {limit}, the answer included"
    return context_exceeded(field, message, max_model_len, prompt_tokens=length)

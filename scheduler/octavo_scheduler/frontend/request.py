"""A request that has passed validation, as a front end keeps it, and the call that brought it."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from octavo_scheduler.frontend.chat.formats import Syntax
from octavo_scheduler.frontend.checkpoint import Delivered
from octavo_scheduler.params import SamplingParams
from octavo_scheduler.request import Request
from octavo_scheduler.teams import ANYONE, Team

REQUEST_ID_HEADER = "x-request-id"
MAX_LABEL_LENGTH = 256


@dataclass(frozen=True)
class TextOptions:
    """How a request's tokens become its text, its reasoning and its tool calls."""

    stop_strings: tuple[str, ...] = ()
    keeps_stop: bool = False  # the string or the token that ends the text
    keeps_special_tokens: bool = False
    strips_first_space: bool = False
    syntax: Syntax | None = None
    hides_reasoning: bool = False
    echo: str = ""  # what the text starts with


@dataclass(frozen=True)
class Circumstances:
    """What decides a prompt's tokens, beside the request and the model."""

    max_model_len: int = 0  # what the workers can hold, for truncation
    now: datetime = field(default_factory=datetime.now)  # local, for a template that prints it


@dataclass(frozen=True)
class TextRequest:
    """The request that the scheduler runs, and the parts of it that are text and so stay here."""

    core: Request
    correlation_id: str = ""
    text: TextOptions = TextOptions()
    returns_prompt_ids: bool = False
    returns_tokens_as_ids: bool = False
    is_truncated: bool = False
    prompt_offsets: Sequence[int] = ()  # of each token in a text prompt that is scored whole
    circumstances: Circumstances = field(default_factory=Circumstances)
    delivered: Delivered | None = None  # if it resumes a broken stream

    @property
    def prompt_digest(self) -> str:
        return hashlib.sha256(self.core.prompt).hexdigest()[:32]

    @property
    def settings_digest(self) -> str:
        """A digest of the settings that a change in the server's defaults could alter.

        A later release with more settings must give the same digest. So the list is explicit, and
        a filter counts only while it is on.
        """
        params, syntax = self.core.params, self.text.syntax
        sampling, rules = params.sampling, params.rules
        settings = (
            sorted(sampling.filters.items() - SamplingParams().filters.items()),
            (sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty),
            (params.min_tokens, sorted(params.stop_ids), self.text.stop_strings),
            params.logprobs and params.logprobs_mode,
            rules and (hex(rules.banned), hex(rules.banned_first), sorted(rules.banned_after)),
            syntax
            and (syntax.calls and syntax.calls.name, syntax.reasoning and syntax.reasoning.end),
        )
        return hashlib.sha256(repr(settings).encode(errors="replace")).hexdigest()[:16]


@dataclass(frozen=True)
class CallInfo:
    """What logs and traces need of a gRPC or HTTP call."""

    route: str = ""  # its method or its path
    headers: Mapping[str, str] = field(default_factory=dict)
    deadline: float = math.inf  # on the monotonic clock
    team: Team = ANYONE

    @property
    def request_id(self) -> str:
        return self.headers.get(REQUEST_ID_HEADER, "")[:MAX_LABEL_LENGTH]

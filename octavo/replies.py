"""What the clients return. generation.proto describes each field."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from octavo_common.protos import generation_pb2 as pb

FinishReason = Literal["stop", "length", "tool_calls", "other"]

_REASONS: dict[int, FinishReason | None] = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True)
class Logprob:
    """A token, its log probability, and in `top` the likeliest tokens at its position."""

    token_id: int
    token: str
    bytes: bytes
    logprob: float | None  # None for a prompt's first token
    top: list["Logprob"]


@dataclass(frozen=True)
class ToolCall:
    """A call of one of the request's tools. In a stream, its first part has the id and name."""

    index: int
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class Choice:
    """One of a request's `n` outputs. In a stream, it holds only the new tokens."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None  # None until the choice finishes
    matched_stop: str
    beam_score: float | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """A whole answer as the assistant's message, for the history of the next turn."""
        calls = list(map(asdict, self.tool_calls))
        more = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}


@dataclass(frozen=True)
class Usage:
    """A request's token counts. `cached_tokens` are prompt tokens found in the prefix cache."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0  # among the completion's
    draft_tokens: int = 0  # those that speculative decoding guessed
    accepted_draft_tokens: int = 0


@dataclass(frozen=True)
class Timings:
    """Seconds from a request's arrival until it first ran, its first token and its last token."""

    queue: float
    first_token: float
    total: float


@dataclass(frozen=True)
class Reply:
    """A complete response, or one chunk of a stream.

    In a stream, only the last chunk has `usage`, `timings` and `weights`.
    """

    id: str
    model: str
    fingerprint: str
    seed: int
    choices: list[Choice]
    prompt_logprobs: list[Logprob]
    usage: Usage | None
    timings: Timings | None
    prompt_token_ids: list[int] = field(default_factory=list)
    weights: str = ""  # unlike `fingerprint`, the same on any hardware

    @property
    def text(self) -> str:
        """The text of choice 0."""
        return next((choice.text for choice in self.choices if choice.index == 0), "")

    @property
    def reasoning(self) -> str:
        """The reasoning of choice 0."""
        return next((choice.reasoning for choice in self.choices if choice.index == 0), "")

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls of choice 0."""
        return next((choice.tool_calls for choice in self.choices if choice.index == 0), [])


@dataclass(frozen=True)
class ModelInfo:
    """The served model's name and limits."""

    model: str
    revision: str
    architecture: str
    max_model_len: int
    vocab_size: int
    eos_token_ids: list[int]
    has_chat_template: bool
    served_names: list[str] = field(default_factory=list)  # `model` is the first
    root: str = ""  # the Hub name or the folder behind those names
    version: str = ""
    adapters: dict[str, str] = field(default_factory=dict)  # each one's digest, by its name
    weights: str = ""  # as in a reply with no adapter; empty while no worker is ready


def reply_of(message: pb.GenerateResponse | pb.StreamGenerateResponse) -> Reply:
    """Converts a protobuf response to a `Reply`. Slicing a repeated field is the fastest copy."""
    usage = timings = None
    if message.HasField("usage"):
        counts = message.usage
        times = message.timings
        usage = Usage(
            counts.prompt_tokens,
            counts.completion_tokens,
            counts.cached_tokens,
            counts.reasoning_tokens,
            counts.draft_tokens,
            counts.accepted_draft_tokens,
        )
        spans = times.queue, times.first_token, times.total
        timings = Timings(*(span.ToTimedelta().total_seconds() for span in spans))
    return Reply(
        message.id,
        message.model,
        message.fingerprint,
        message.seed,
        [_choice(choice) for choice in message.choices[:]],
        list(map(_logprob, message.prompt_logprobs[:])),
        usage,
        timings,
        message.prompt_token_ids[:],
        message.weights,
    )


def model_info_of(message: pb.GetModelResponse) -> ModelInfo:
    return ModelInfo(
        message.model,
        message.revision,
        message.architecture,
        message.max_model_len,
        message.vocab_size,
        list(message.eos_token_ids),
        message.has_chat_template,
        list(message.served_names) or [message.model],  # an older server sends only `model`
        message.root,
        message.version,
        {each.name: each.digest for each in message.adapters},
        message.weights,
    )


def _choice(choice: pb.Choice) -> Choice:
    return Choice(
        choice.index,
        choice.text,
        choice.token_ids[:],
        list(map(_logprob, choice.logprobs[:])),
        _REASONS.get(choice.finish_reason, "other"),  # a newer server may add reasons
        choice.matched_stop,
        choice.beam_score if choice.HasField("beam_score") else None,
        choice.reasoning,
        [ToolCall(each.index, each.id, each.name, each.arguments) for each in choice.tool_calls[:]],
    )


def _logprob(entry: pb.TokenLogprob) -> Logprob:
    logprob = entry.logprob if entry.HasField("logprob") else None
    return Logprob(
        entry.token_id, entry.token, entry.bytes, logprob, list(map(_logprob, entry.top))
    )

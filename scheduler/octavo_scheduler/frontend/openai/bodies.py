"""What OpenAI's requests may hold. Only types are checked here; the validator checks values."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from octavo_scheduler.errors import Reason, RequestError, invalid

Int = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Ids = Annotated[list[Annotated[Int, Field(strict=True)]], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]

_UNION_ERRORS = {
    "prompt": "must be a string, a list of token ids, or a list of either",
    "stop": "must be a string or a list of strings",
    "content": 'must be a string, or a list of parts of type "text"',
}


class _Strict(BaseModel):
    """An object that refuses unknown fields, since ignoring one could change the answer."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, data: Any) -> Any:
        """Drops fields that ask for nothing: any that is null, and an unknown one that is []."""
        if not isinstance(data, dict):
            return data
        known = cls.model_fields
        kept = {name: data[name] for name in known if data.get(name) is not None}
        for name, value in data.items():
            if name not in known and value is not None and value != []:
                return kept | {name: value}  # one is enough to refuse, and each costs an error
        return kept


class StreamOptions(_Strict):
    """Where a stream reports its usage."""

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class ResponseFormat(_Strict):
    """The form of the answer. Only plain text is supported."""

    type: Literal["text"]


class Body(_Strict):
    """The fields that both completion routes have."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int | None = None
    min_p: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Int, float] = {}
    max_tokens: Int | None = None
    max_completion_tokens: Int | None = None
    min_tokens: Int = 0
    stop: str | Texts = []
    stop_token_ids: Ids = []
    ignore_eos: bool = False
    priority: Int = 0
    cache_salt: str = ""
    response_format: ResponseFormat | None = None
    user: str = ""


class CompletionBody(Body):
    """The body of /v1/completions."""

    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
    echo: bool = False
    logprobs: Int | None = None
    best_of: Int | None = None
    suffix: Literal[""] = ""


class TextPart(_Strict):
    """One part of a message's content."""

    type: Literal["text"]
    text: str


class Message(_Strict):
    """One turn of a chat."""

    role: str
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""


class ChatBody(Body):
    """The body of /v1/chat/completions."""

    messages: list[Message] = Field(fail_fast=True)
    logprobs: bool = False
    top_logprobs: Int = 0
    chat_template_kwargs: dict[str, Any] = {}
    # None of these can change an answer, since there are no tools.
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = False
    store: bool = False
    metadata: dict[str, str] = {}
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""


B = TypeVar("B", bound=Body)


def parse(kind: type[B], data: bytes) -> B:
    """Parses a body, or raises an error that names its most telling fault."""
    try:
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)
    # An unsupported field comes first, since it explains the faults beside it.
    fault = min(faults, key=lambda each: (each["type"] != "extra_forbidden", len(each["loc"])))
    path = [str(part)[:100] for part in fault["loc"]]
    for depth, name in enumerate(path, 1):
        if name in _UNION_ERRORS and depth < len(path):  # the rest names one member of a union
            raise invalid(".".join(path[:depth]), _UNION_ERRORS[name])
    if fault["type"] == "extra_forbidden":
        raise RequestError(Reason.UNKNOWN_FIELD, "is not supported", ".".join(path))
    raise invalid(".".join(path), fault["msg"] if path else f"the body: {fault['msg']}")

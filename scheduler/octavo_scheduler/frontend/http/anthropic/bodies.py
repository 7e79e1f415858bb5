"""What requests to /v1/messages and its count_tokens may hold. The validator checks the values."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from octavo_scheduler.frontend.http.body.strict import Int, Lenient, Strict, Texts
from octavo_scheduler.frontend.http.body.tagged import by_type
from octavo_scheduler.frontend.http.openai.bodies import GenerationBody
from octavo_scheduler.frontend.validation.checks import MAX_MESSAGES
from octavo_scheduler.json_values import Json

# Prefixes of the types of tools that Anthropic's own servers run.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "mcp_toolset", "advisor")


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _blocks(block: Any) -> Any:
    """The type of a list of `block`, which also accepts a string as one text block."""
    return Annotated[list[block], Field(fail_fast=True), BeforeValidator(_as_blocks)]


# The blocks of a history are earlier answers, with whatever a client library has added to them.


class Text(Lenient):
    type: Literal["text"]
    text: str


_Texts: Any = _blocks(Text)


class _Source(Lenient):
    type: Literal["text", "content"]
    data: str = ""
    content: _Texts = []


class Document(Lenient):
    source: _Source
    title: str | None = None
    context: str | None = None


class SearchResult(Lenient):
    title: str
    source: str
    content: _Texts


class ToolReference(Lenient):
    tool_name: str


Readable = Text | Document | SearchResult | ToolReference
_READABLE = {"text": Text, "document": Document, "search_result": SearchResult}
_NO_IMAGES = ". Images are not supported"
_ResultBlocks: Any = _blocks(
    by_type({**_READABLE, "tool_reference": ToolReference}, hint=_NO_IMAGES)
)


class ToolResult(Lenient):
    tool_use_id: str
    content: _ResultBlocks = []
    is_error: bool | None = None


class ToolUse(Lenient):
    id: str
    name: str
    input: Json


class Thinking(Lenient):
    thinking: str = ""  # a redacted block has none
    signature: str | None = None


Block = Readable | ToolResult | ToolUse | Thinking
_OF_TOOLS = {"tool_use": ToolUse, "tool_result": ToolResult}
_OF_THINKING = {"thinking": Thinking, "redacted_thinking": Thinking}
_Blocks: Any = _blocks(by_type({**_READABLE, **_OF_TOOLS, **_OF_THINKING}, hint=_NO_IMAGES))


class Message(Lenient):
    """One turn of a chat."""

    role: Literal["user", "assistant", "system"]
    content: _Blocks


class Tool(Strict):
    """A function that the model may call."""

    ignored = {"type", "cache_control", "defer_loading", "allowed_callers"}
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = Field([], fail_fast=True)
    strict: bool = False
    eager_input_streaming: bool = False


class HostedTool(BaseModel):
    """A tool that only Anthropic can run. The model is not shown it."""


_AnyTool: Any = by_type(
    {"custom": Tool, "(hosted)": HostedTool},
    default="custom",
    member_of=lambda kind: "(hosted)" if kind.startswith(_HOSTED) else kind,
)


class ToolChoice(Strict):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> "ToolChoice":
        if (self.type == "tool") != bool(self.name):
            raise ValueError("needs a name with the type tool, and none with any other")
        return self


class ThinkingSettings(Strict):
    """Whether the model reasons, and for how many tokens at most."""

    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: Int | None = Field(default=None, ge=0)
    display: str = "summarized"


class OutputFormat(Strict):
    """A JSON Schema for the answer."""

    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Strict):
    """The form of the answer, and how long the model reasons."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] = "high"
    format: OutputFormat | None = None


class CountTokensBody(Strict):
    """The fields that make the prompt."""

    ignored = {"cache_control", "context_management", "speed", "user_profile_id", "workspace_id"}
    model: str = ""
    system: _Texts = []
    messages: list[Message] = Field(fail_fast=True, max_length=MAX_MESSAGES)
    tools: list[_AnyTool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingSettings = ThinkingSettings()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier name, which some clients still send
    chat_template_kwargs: Json = {}


class MessagesBody(GenerationBody, CountTokensBody):
    """The body of /v1/messages."""

    ignored = GenerationBody.ignored | CountTokensBody.ignored
    ignored |= {"inference_geo", "diagnostics", "billing_policy", "fallbacks"}
    max_tokens: Int = Field(ge=1)
    stop_sequences: Texts = []
    thread: Json | None = None

    @field_validator("thread")
    @classmethod
    def _is_refused(cls, _value: Json) -> None:
        raise ValueError("is not supported, since nothing is stored: send the whole conversation")

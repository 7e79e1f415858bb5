"""The scheduler's options."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from octavo_common.errors import FatalError
from octavo_common.logprobs_mode import DEFAULT_MODE, LogprobsMode
from octavo_common.options import option, parse_json_object, parse_size, parse_tokens
from octavo_common.quantization import METHODS, ON_LOAD
from octavo_common.sockets import DEFAULT_WORKER_ADDRESS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
API_KEY_VARIABLES = ["OCTAVO_API_KEY", "VLLM_API_KEY"]
_INT32 = 2**31 - 1
_JSON_OBJECT: dict[str, Any] = {"parser": parse_json_object, "metavar": "JSON"}
ToolCallParser = Literal[
    "auto",
    "hermes",
    "qwen3_xml",
    "qwen3_coder",
    "llama3_json",
    "mistral",
    "granite",
    "phi4_mini_json",
    "gemma4",
    "openai",
    "olmo3",
    "json",
]
ReasoningParser = Literal[
    "auto", "none", "qwen3", "deepseek_r1", "olmo3", "gemma4", "openai_gptoss", "mistral", "granite"
]


def _parse_unread_limit(text: object) -> int:
    if (size := parse_size(str(text))) < 1000:
        raise ValueError("it must be at least 1kB")
    return size


def _parse_max_model_len(text: object) -> int | None:
    if str(text).lower() in ("auto", "-1"):  # vLLM's spellings of our default
        return None
    if (length := parse_tokens(text)) < 2:
        raise ValueError("it must be at least 2")
    return length


def _parse_token_budget(text: object) -> int:
    if not 1 <= (count := parse_tokens(text)) <= _INT32:
        raise ValueError(f"it must be from 1 to {_INT32}")
    return count


def _parse_quantization(text: str) -> str | None:
    name = text.lower().removesuffix("_marlin")  # vLLM's name for a kernel of the same format
    if name not in (*ON_LOAD, *METHODS, "gguf", "none"):
        raise ValueError(f"{text!r} is not one of {', '.join(ON_LOAD)}")
    return None if name == "none" else name


def _parse_metrics_prefix(text: str) -> str:
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*:?", text):
        raise ValueError(f"{text!r} is not a metric's name, such as vllm")
    return text.removesuffix(":")


def keys_in(values: list[str] | None) -> list[str]:
    """The keys of a repeated option, each of whose values may list several with commas."""
    keys = (key.strip() for value in values or () for key in value.split(","))
    return list(dict.fromkeys(filter(None, keys)))


@dataclass(frozen=True)
class SchedulerConfig:
    """Each field is a flag of `octavo scheduler` and of `serve`, and an environment variable."""

    model: str = option(
        DEFAULT_MODEL, "A Hugging Face name, a folder, or a .gguf file.", positional=True
    )
    revision: str | None = option(None, "A branch, tag or commit on the Hub.")
    tokenizer: str | None = option(
        None, "A Hugging Face name or a folder, whose tokenizer and chat template replace MODEL's."
    )
    quantization: str | None = option(
        None,
        "Quantises an unquantised checkpoint as it loads. A quantised one needs no option.",
        aliases=["-q"],
        parser=_parse_quantization,
        metavar="|".join(ON_LOAD),
    )
    hf_overrides: dict[str, Any] | None = option(
        None, """Changes to the model's config.json, such as {"rope_theta": 1e6}.""", **_JSON_OBJECT
    )
    override_generation_config: dict[str, Any] | None = option(
        None,
        """Changes to the model's generation_config.json, such as {"temperature": 0.5}. """
        "A max_new_tokens here also limits every request.",
        **_JSON_OBJECT,
    )
    logprobs_mode: LogprobsMode = option(
        DEFAULT_MODE,
        "What logprobs hold. Processed ones follow the penalties, masks, temperature and filters.",
    )
    served_model_name: list[str] | None = option(
        None,
        "A name that requests use. Repeat it for several; replies use the first. Unset: MODEL.",
        one_per_line=True,
    )
    chat_template: Path | None = option(None, "A Jinja file to use in place of the model's.")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None,
        """Defaults for the chat template's variables, such as {"enable_thinking": false}.""",
        **_JSON_OBJECT,
    )
    trust_chat_control_tokens: bool = option(
        False, "Let the text of a chat's messages spell control tokens, such as <|im_end|>."
    )
    tool_call_parser: ToolCallParser = option(
        "auto", "The format of the model's tool calls. auto reads it from the chat template."
    )
    reasoning_parser: ReasoningParser = option(
        "auto", "How reasoning is marked. auto reads it from the template and the tokenizer."
    )
    host: str = option("127.0.0.1", "Where the API listens.")
    published_host: str | None = option(
        None, "Where a container's ports are published, which only compose knows.", hidden=True
    )
    grpc_port: int = option(50051, "0 takes any free port.", min=0, max=65535)
    http_port: int = option(
        8000, "For OpenAI's API, probes and metrics.", aliases=["--port"], min=0, max=65535
    )
    api_server_count: int = option(
        1, "How many front-end processes serve the two ports.", aliases=["-asc"], min=1, max=64
    )
    api_key: list[str] | None = option(
        None,
        "A key that callers must send. For several, repeat it or use commas. Each is a team.",
        secret=True,
        envvar=API_KEY_VARIABLES,
    )
    keys_file: Path | None = option(
        None, "A YAML file of teams, with their keys and limits. It is read again when it changes."
    )
    admin_key: list[str] | None = option(
        None,
        "A key for the admin service and /metrics. There may be several. "
        "Unset: only this user on this host may change the server.",
        secret=True,
    )
    state_dir: Path | None = option(
        None,
        "Where to record what the admin service changes, for the next start. "
        "Unset: under ~/.local/state/octavo, by MODEL and the port.",
    )
    private: bool = option(False, "Keep no state, unless --state-dir is set.", hidden=True)
    allowed_origins: list[str] | None = option(
        None,
        "An origin whose web pages may call, such as https://app.example, or *. "
        "For several, repeat it or use commas.",
    )
    ssl_certfile: Path | None = option(
        None, "A PEM certificate chain: turns TLS on for both ports."
    )
    ssl_keyfile: Path | None = option(None, "The certificate's private key.")
    worker_bind: str | None = option(
        None,
        f"Where workers join: tcp://HOST:PORT or ipc://PATH. Unset: {DEFAULT_WORKER_ADDRESS}, "
        "or a private socket under `serve`.",
    )
    max_model_len: int | None = option(
        None,
        "The most tokens in a prompt and its answer, such as 4096 or 8K. "
        "Unset: the model's, cut to the KV cache.",
        parser=_parse_max_model_len,
        metavar="TOKENS",
    )
    max_num_seqs: int | None = option(
        None,
        "The most sequences on each worker. Unset: 256, or 1024 on a GPU with 70 GiB or more.",
        min=1,
        max=_INT32,
    )
    max_num_batched_tokens: int | None = option(
        None,
        "The most tokens in a step. Unset: 256 on a CPU, 2048 on a GPU, 8192 on one with 70 GiB.",
        parser=_parse_token_budget,
        metavar="TOKENS",
    )
    block_size: int = option(16, "Tokens in a KV block.", min=1, max=1024)
    enable_prefix_caching: bool = option(
        True, "Reuse the blocks of prompts and answers seen before."
    )
    preemption_mode: Literal["recompute", "swap"] = option(
        "recompute", "What becomes of a preempted request's blocks."
    )
    speculation: Literal["auto", "off", "ngram", "draft"] = option(
        "auto",
        "How to guess tokens ahead. It changes no answer on a batch-invariant back end. "
        "auto is draft with --draft-model, or else ngram on such a back end.",
    )
    draft_model: str | None = option(
        None,
        "A small model with MODEL's vocabulary: a Hugging Face name, a folder, or a .gguf file.",
    )
    draft_quantization: Literal["auto", "none", "int8", "int4", "fp8"] = option(
        "auto", "How to quantise the draft model as it loads. auto is int8 on the cpu back end."
    )
    num_speculative_tokens: int | None = option(
        None,
        "While --speculation is on, draft this many tokens even where it does not pay, to test or "
        "measure. Unset: the depth follows each sequence's acceptance and the load.",
        min=1,
        max=32,
    )
    lora_modules: list[str] | None = option(
        None,
        "A LoRA adapter to serve, as NAME=PATH, with a folder in peft's format or a Hugging Face "
        "name. For several, repeat it.",
        one_per_line=True,
    )
    max_loras: int = option(
        8,
        "The most adapters that a worker holds at once. Any number may be served.",
        min=1,
        max=1024,
    )
    max_lora_memory: int = option(
        4 << 30,
        "The most that all the served adapters' weights may take in the scheduler's memory.",
        parser=lambda text: parse_size(str(text)),
        show_default="4GiB",
        metavar="SIZE",
    )
    max_queue: int = option(4096, "The most waiting requests.", min=1)
    max_unread_output: int = option(
        16 << 20,
        "The most output that is kept for a caller that has stopped reading, such as 16MiB.",
        parser=_parse_unread_limit,
        show_default="16MiB",
        metavar="SIZE",
    )
    priority_aging: float = option(
        60.0, "Seconds of waiting that make up for one level of priority.", min=0, max=1e9
    )
    waiting_served_ratio: float = option(
        0.0, "Admit requests only once this many wait for each that runs. 0 is off.", min=0, max=1e9
    )
    max_waiting_steps: int = option(
        20, "The most steps for which --waiting-served-ratio delays a request.", min=0
    )
    steps_in_flight: int = option(
        2, "With 2, a worker never waits for its next step.", min=1, max=2
    )
    step_timeout: float = option(
        120.0, "Seconds for a step, before its worker is dropped.", min=0.1, max=1e6
    )
    worker_wait: float = option(
        60.0, "Seconds that a request waits while there is no worker.", min=0, max=1e6
    )
    refuse_without_workers: bool = option(
        False, "Refuse new requests at once while there is no worker, so that a retry moves on."
    )
    shutdown_delay: float = option(
        0.0,
        "Seconds for which a stopping scheduler is not ready but still takes requests, "
        "until its load balancer has noticed.",
        min=0,
        max=1e6,
    )
    shutdown_timeout: float = option(
        30.0,
        "Seconds to finish requests when the scheduler, or its last worker, stops.",
        min=0,
        max=1e6,
    )
    metrics_prefix: str = option(
        "octavo",
        "What the metrics' names start with. vllm suits vLLM's dashboards and autoscalers.",
        parser=_parse_metrics_prefix,
        metavar="NAME",
    )
    otlp_traces_endpoint: str | None = option(
        None,
        "Where to send OpenTelemetry traces, such as http://localhost:4317 for gRPC, "
        "or http://localhost:4318/v1/traces for HTTP.",
    )

    def __post_init__(self) -> None:
        for flag, values in (("--api-key", self.api_key), ("--admin-key", self.admin_key)):
            if values and not keys_in(values):
                raise FatalError(f"{flag} is empty, which would leave the server open")
        if not self.draft_model and self.speculation == "draft":
            raise FatalError("--speculation draft needs --draft-model")
        if self.draft_model and self.speculation == "ngram":
            raise FatalError("give --speculation ngram or --draft-model, not both")

    @property
    def served_names(self) -> list[str]:
        """The names under which the model is served. Replies and metrics have the first."""
        return list(dict.fromkeys(filter(None, self.served_model_name or ()))) or [self.model]

    @property
    def adapter_sources(self) -> dict[str, str]:
        """The path of each of `--lora-modules`, by its name. Raises FatalError."""
        sources: dict[str, str] = {}
        for entry in filter(str.strip, self.lora_modules or ()):
            name, _, source = map(str.strip, entry.partition("="))
            if not source or name in sources:
                fault = "that name is given twice" if source else "give it as NAME=PATH"
                raise FatalError(f"--lora-modules {entry}: {fault}")
            sources[name] = source
        return sources

    @property
    def max_unread_in_frontend(self) -> int:
        """The limit on unread output for all of one front end's requests together."""
        return 16 * self.max_unread_output

    def address(self, port: int) -> str:
        """HOST:PORT, with brackets around an IPv6 host."""
        host = self.host.strip("[]")
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

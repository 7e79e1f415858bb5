"""The parts of vLLM's command line that an alias of one of our flags cannot express."""

import os
from collections.abc import Sequence

from octavo.commands import dotted_flags
from octavo_common.errors import FatalError

# Switches for what Octavo always does, or never needs. Each may have `no-` in front.
_SWITCHES = {
    "async-scheduling",
    "disable-log-requests",
    "disable-log-stats",
    "disable-uvicorn-access-log",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-log-requests",
    "enable-lora",
    "enable-prompt-tokens-details",
    "enable-reasoning",
    "enable-request-id-headers",
    "trust-remote-code",  # a model's own code is never run
}
# Flags that change nothing at these values.
_SETTLED = {
    "distributed-executor-backend": ["mp"],
    "generation-config": ["auto"],
    "guided-decoding-backend": ["auto", "guidance"],
    "load-format": ["auto", "safetensors", "gguf"],
    "pipeline-parallel-size": ["1"],
    "scheduling-policy": ["fcfs", "priority"],
    "tokenizer-mode": ["auto"],
    "uvicorn-log-level": ["critical", "error", "warning", "info", "debug", "trace"],
}
_ANY_VALUE = ("max-cpu-loras", "max-lora-rank")  # limits that Octavo does not need to be told
_SPECULATION = ("speculative-config", "speculative-model", "ngram-prompt-lookup-max")
_TAKE_SEVERAL = ("served-model-name", "api-key", "lora-modules")


def is_ignored(name: str, value: str) -> bool:
    """Whether this is a vLLM option with no effect here. Raises if its value would have one."""
    if name in _SPECULATION:
        raise FatalError(
            f"vLLM's --{name} is not needed: n-gram drafts are on by default, "
            "and --draft-model MODEL drafts with a model"
        )
    if name in _SETTLED and value.lower() not in ("", *_SETTLED[name]):
        raise FatalError(f"vLLM's --{name} is supported only as {' or '.join(_SETTLED[name])}")
    return name in (*_SETTLED, *_ANY_VALUE) or name.removeprefix("no-") in _SWITCHES


def translate(arguments: Sequence[str]) -> list[str]:
    """Rewrites the arguments of `serve` or `scheduler`, so that vLLM's keep their meaning.

    `--model X` becomes MODEL. After MODEL, `--served-model-name a b` becomes a repeated flag.
    """
    left = dotted_flags.joined(arguments)
    kept: list[str] = []
    while left:
        word = left.pop(0)
        _, has_value, value = word.partition("=")
        name = _name_of(word)
        if name in ("model", *_SETTLED, *_ANY_VALUE):
            if not has_value and not left:
                raise FatalError(f"--{name} needs a value")
            value = value if has_value else left.pop(0)
        if name == "model":
            kept.insert(0, value)
        elif not is_ignored(name, value):
            kept.append(word)
    repeated = _with_repeated_flags(kept)
    if repeated == kept or not kept[0].startswith("-"):
        return repeated
    # One such word is MODEL, as in `--api-key KEY MODEL`, unless a file may name the model.
    has_file = os.environ.get("OCTAVO_CONFIG") or any(_name_of(w) == "config" for w in kept)
    if has_file or len(repeated) > len(kept) + 1:
        raise FatalError(
            "several words follow --api-key, --lora-modules or --served-model-name, and one may be "
            "MODEL: put MODEL first, or repeat the flag"
        )
    return kept


def _with_repeated_flags(arguments: list[str]) -> list[str]:
    repeated: list[str] = []
    for word in arguments:
        flag = repeated[-2] if len(repeated) > 1 else ""
        if _name_of(flag) in _TAKE_SEVERAL and "=" not in flag and not word.startswith("-"):
            repeated.append(flag)
        repeated.append(word)
    return repeated


def _name_of(word: str) -> str:
    flag = word.partition("=")[0]
    if flag == "-pp":
        return "pipeline-parallel-size"
    return flag[2:].replace("_", "-") if flag.startswith("--") else ""

"""What a reply's logprobs hold, as vLLM's `--logprobs-mode` has it."""

from typing import Literal

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
DEFAULT_MODE: LogprobsMode = "raw_logprobs"


def is_processed(mode: str) -> bool:
    """Whether logprobs are taken after the logit edits, masks, temperature and filters."""
    return mode.startswith("processed")


def gives_logits(mode: str) -> bool:
    return mode.endswith("logits")

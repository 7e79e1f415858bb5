"""Measures how far logprobs on real text lie from those of transformers in float32."""

import argparse
import inspect
import textwrap
from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import engines
from octavo import Client
from octavo_scheduler.config import DEFAULT_MODEL

Prompts = Sequence[list[int]]

# Prose and code that come with Python: parts of its language reference, and two of its modules.
TEXTS = [
    *(topics[name] for name in ("execmodel", "types", "import", "formatstrings")),
    *map(inspect.getsource, (textwrap, argparse)),
]


def prompts_for(model: str, length: int) -> Prompts:
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [tokenizer.encode(text, truncation=True, max_length=length) for text in TEXTS]


@torch.no_grad()
def transformers_logprobs(model: str, dtype: torch.dtype, prompts: Prompts) -> torch.Tensor:
    """The logprob of each token but a prompt's first. The last softmax is in float32."""
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    logprobs = []
    for prompt in map(torch.tensor, prompts):
        rows = loaded(prompt[None]).logits[0, :-1].float().log_softmax(dim=1)
        logprobs.append(rows.gather(1, prompt[1:, None])[:, 0])
    return torch.cat(logprobs)


def octavo_logprobs(model: str, prompts: Prompts, **options: object) -> torch.Tensor:
    with engines.serving(model, **options) as address, Client(address) as client:
        replies = [client.generate(each, max_tokens=1, prompt_logprobs=True) for each in prompts]
    return torch.tensor([entry.logprob for each in replies for entry in each.prompt_logprobs[1:]])


def errors(logprobs: torch.Tensor, exact: torch.Tensor) -> list[float]:
    """The mean absolute difference, its 99th percentile, and the largest."""
    differences = (logprobs - exact).abs()
    return [
        float(each) for each in (differences.mean(), differences.quantile(0.99), differences.max())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--length", type=int, default=1024, help="tokens of each text, at most")
    parser.add_argument("--instruction-set", default="auto")
    parser.add_argument("--float32", action="store_true", help="skip the narrower types")
    options = parser.parse_args()
    prompts = prompts_for(options.model, options.length)
    exact = transformers_logprobs(options.model, torch.float32, prompts)

    def report(name: str, logprobs: torch.Tensor) -> None:
        print(f"{name:44}" + "".join(f"{each:10.6f}" for each in errors(logprobs, exact)))

    print(f"{f'{len(exact):,} tokens':44}      mean       99%   largest")
    types = [("float32", "float32")]
    if not options.float32:
        narrow = transformers_logprobs(options.model, torch.bfloat16, prompts)
        report("transformers, bfloat16", narrow)
        types[:0] = [("bfloat16", "bfloat16"), ("bfloat16", "float16"), ("float32", "float16")]
    for compute, cache in types:
        settings = {"compute_dtype": compute, "kv_cache_dtype": cache}
        settings["instruction_set"] = options.instruction_set
        logprobs = octavo_logprobs(options.model, prompts, **settings)
        report(f"Octavo, {compute} with a {cache} cache", logprobs)


if __name__ == "__main__":
    main()

"""Measures what each quantisation costs on real text, beside llama.cpp on the same files."""

import argparse
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks import accuracy, engines, hardware, kernels, makers
from benchmarks.accuracy import Prompts
from benchmarks.steps import Steps
from octavo_common import quantization
from octavo_kernels.interface.graphs import Context, Inputs
from octavo_scheduler.config import DEFAULT_MODEL

Logits = Iterator[torch.Tensor]  # for each prompt: [tokens, vocabulary]

GROUP_SIZE = 64  # the largest that divides SmolLM2's widths
FORMATS = ["awq", "gptq", "gptq-act-order", "ct-w4a16", "ct-w8a8", "ct-fp8-dynamic", "fp8-blocks"]


def transformers_logits(model: str, prompts: Prompts) -> Logits:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return (loaded(torch.tensor([prompt])).logits[0] for prompt in prompts)


def octavo_logits(model: str | Path, prompts: Prompts, **options: object) -> Logits:
    """From a worker's own model and cache, since the API gives only a token's top 20."""
    runner = kernels.load_rank(str(model), compute_dtype="float32", **options).runner
    for prompt in prompts:
        batch = Steps(1, len(prompt), 16).batch(runner.cache, len(prompt))
        inputs = Inputs(torch.tensor(prompt, dtype=torch.int32), batch.positions)
        yield runner.model.head(runner.model.forward(inputs, Context.of(runner.cache, batch)))


def llama_cpp_logits(file: Path, prompts: Prompts) -> Logits:
    command = [engines.PEERS / "llama/bin/logits", file, str(hardware.CORES)]
    for prompt in prompts:
        result = subprocess.run(
            command, input=np.int32(prompt).tobytes(), capture_output=True, check=True
        )
        yield torch.frombuffer(bytearray(result.stdout), dtype=torch.float32).view(len(prompt), -1)


def logprobs_of(logits: Logits) -> torch.Tensor:
    return torch.cat([rows[:-1].log_softmax(dim=1) for rows in logits])


def divergences(exact: torch.Tensor, logprobs: torch.Tensor) -> torch.Tensor:
    """The KL divergence at each token."""
    return (exact - logprobs).mul_(exact.exp()).sum(dim=1)


def made(recipe: str, model: str) -> Path:
    folder = makers.ENVIRONMENTS / f"{model.rpartition('/')[2]}.{recipe}"
    if not (folder / "dequantized.json").exists():
        makers.write_checkpoint(recipe, model, folder, GROUP_SIZE)
    return folder


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--length", type=int, default=1024, help="tokens of each text, at most")
    parser.add_argument(
        "--makers", action="store_true", help="AWQ, GPTQ and the like instead: 17 GB of packages"
    )
    options = parser.parse_args()
    model = options.model
    prompts = accuracy.prompts_for(model, options.length)
    tokens = torch.tensor([token for prompt in prompts for token in prompt[1:]])[:, None]
    exact = logprobs_of(transformers_logits(model, prompts))

    def report(name: str, logits: Logits, own: torch.Tensor | None = None) -> torch.Tensor:
        logprobs = logprobs_of(logits)
        each = divergences(exact, logprobs)
        same = (logprobs.argmax(dim=1) == exact.argmax(dim=1)).float().mean()
        moved = (logprobs.gather(1, tokens) - exact.gather(1, tokens)).abs().mean()
        added = "" if own is None else f"{divergences(own, logprobs).mean():12.5f}"
        print(f"{name:24}{each.mean():10.5f}{same:10.1%}{moved:10.4f}{added}", flush=True)
        return each

    print(
        f"{f'{len(tokens):,} tokens':24}        KL  same top   logprob  KL from the file's weights"
    )
    if options.makers:
        for recipe in FORMATS:
            report(recipe, octavo_logits(made(recipe, model), prompts, tokenizer=model))
        return
    report("16 bits", octavo_logits(model, prompts))
    report("16 bits, int8 cache", octavo_logits(model, prompts, kv_cache_dtype="int8"))
    for name in quantization.ON_LOAD:
        report(name, octavo_logits(model, prompts, quantization=name))
    for name in engines.GGUF_TYPES:
        file = engines.gguf_file(model, name)
        own = logprobs_of(
            octavo_logits(file, prompts, backend="reference", kv_cache_dtype="float32")
        )
        ours = report(name, octavo_logits(file, prompts), own)
        gaps = ours - report(f"{name}, llama.cpp", llama_cpp_logits(file, prompts), own)
        print(
            f"{'  ours less theirs':24}{gaps.mean():10.5f} +- {gaps.std() / len(gaps) ** 0.5:.5f}"
        )


if __name__ == "__main__":
    main()

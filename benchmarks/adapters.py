"""Times batches that are spread over 8 LoRA adapters, beside the same batches on the base model."""

import argparse
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

from benchmarks import engines
from octavo import Client
from octavo.bench.loads import LOADS, Job, Load
from octavo.commands.admin import Admin
from octavo.connection import open_channel
from octavo_scheduler.config import DEFAULT_MODEL

NUM_ADAPTERS = 8
CASES = {
    "chat": LOADS["chat"],
    "batch-32": Load([(32, 128)] * 32),
    "batch-8": Load([(32, 128)] * 8),
    "prefill": Load([(512, 1)] * 8),
    "single": LOADS["single"],
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}  # peft saves the first by default


def write_adapters(model: str, rank: int, folder: Path) -> dict[str, list[str]]:
    """Random ones for every linear layer but the head. Returns their folders' names, by type."""
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    names = {kind: [f"{kind}-{index}" for index in range(NUM_ADAPTERS)] for kind in DTYPES}
    for kind, dtype in DTYPES.items():
        for name in names[kind]:
            for key, parameter in adapted.named_parameters():
                if "lora_" in key:
                    parameter.data = (0.01 * torch.randn(parameter.shape)).to(dtype)
            adapted.save_pretrained(folder / name)
    return names


def seconds_for(client: Client, jobs: list[Job], models: list[str]) -> float:
    """The jobs take the models in turn, and all start at once."""

    def run(job: Job, model: str) -> None:
        settings = {"max_tokens": job.max_tokens, "temperature": 0, "ignore_eos": True}
        client.generate(job.prompt, model=model, **settings)

    with ThreadPoolExecutor(len(jobs)) as pool:
        began = time.perf_counter()
        list(pool.map(run, jobs, cycle(models)))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--loads", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rng = random.Random(0)
    settings = {"kv_cache_size": "3GiB", "max_loras": NUM_ADAPTERS * len(DTYPES)}
    with (
        tempfile.TemporaryDirectory() as folder,
        engines.serving(options.model, **settings) as address,
        open_channel(address) as channel,
        Client(address) as client,
    ):
        variants = {"base": [""]} | write_adapters(options.model, options.rank, Path(folder))
        for name in (name for kind in DTYPES for name in variants[kind]):
            Admin(channel, None).load_adapter(name, f"{folder}/{name}")
            client.generate([5], model=name, max_tokens=1)
        for case in options.loads:
            load = CASES[case]
            count = sum(prompt if case == "prefill" else output for prompt, output in load.lengths)
            runs = [
                [seconds_for(client, load.jobs(rng), models) for models in variants.values()]
                for _ in range(options.repeats)
            ]
            print(f"{case}, {options.model}, rank {options.rank}")
            for index, name in enumerate(variants):
                rate = count / statistics.median(run[index] for run in runs)
                ratios = [run[0] / run[index] for run in runs]
                each = " ".join(f"{ratio:.0%}" for ratio in ratios)
                print(
                    f"  {name:10}{rate:8.1f} tokens/s, "
                    f"{statistics.median(ratios):.0%} of the base model's ({each})",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""A roofline model of this machine: its peak rates, and the least time that a load can take."""

import json
import random
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download

from octavo.bench.loads import Load
from octavo_worker.loading.resources import usable_cores

CORES = max(1, int(usable_cores()))

_X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f"],
    "avx512_bf16": ["-mavx512bf16"],
    "amx": ["-mavx512bf16", "-mamx-tile", "-mamx-bf16"],
}


class Ceilings(NamedTuple):
    """The machine's measured peak arithmetic rate and memory bandwidth."""

    instruction_set: str
    flops: float  # per second
    bandwidth: float  # bytes read per second

    def __str__(self) -> str:
        name = re.search("model name.*: (.*)", Path("/proc/cpuinfo").read_text())
        return (
            f"{CORES} cores of {name[1] if name else 'a processor'}: "
            f"{self.flops / 1e9:.0f} GFLOP/s in {self.instruction_set}, "
            f"{self.bandwidth / 1e9:.1f} GB/s"
        )


def measure_ceilings(instruction_set: str) -> Ceilings:
    """Compiles and runs ceilings.cpp for the instruction set of a back end's `Numerics`."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("ceilings.cpp")
        program = f"{folder}/ceilings"
        flags = ["-O2", "-std=c++17", "-ffp-contract=fast", "-pthread"]
        flags += _X86_FLAGS.get(instruction_set, [])
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        rates = subprocess.check_output([program, str(CORES)]).split()
        return Ceilings(instruction_set, *map(float, rates))


class ModelSize(NamedTuple):
    """The sizes that set a Llama model's cost. Each weight, key and value takes two bytes."""

    layer_weights: int  # parameters in all the decoder layers
    head_weights: int  # parameters in the LM head
    attention_flops: int  # between one query token and one key token
    kv_bytes: int  # for one token

    @classmethod
    def of(cls, model: str) -> "ModelSize":
        config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
        width = config["hidden_size"]
        layers = config["num_hidden_layers"]
        kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
        layer = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
        head = width * config["vocab_size"]
        return cls(layers * layer, head, 4 * width * layers, 4 * kv_width * layers)


def floor_seconds(load: Load, size: ModelSize, best: Ceilings) -> float:
    """Returns the roofline lower bound on the time to serve `load`.

    That is the longer of all its arithmetic and all its memory traffic, because a step can hide
    one behind the other: a prompt's arithmetic behind the decodes' reading of the weights.
    """

    def prefill_flops(length: int) -> float:
        return 2 * size.layer_weights * length + size.attention_flops * length**2 / 2

    shared = load.shared_prefix // 16 * 16  # whole blocks, computed once
    jobs = load.jobs(random.Random())
    flops = sum(prefill_flops(len(job.prompt)) + 2 * size.head_weights for job in jobs)
    flops -= (len(jobs) - 1) * prefill_flops(shared)
    weights = size.layer_weights + size.head_weights
    num_bytes = 2 * weights
    for num_generated in range(1, max(job.max_tokens for job in jobs)):
        context_lens = [
            len(job.prompt) + num_generated for job in jobs if job.max_tokens > num_generated
        ]
        stored = sum(context_lens) - (len(context_lens) - 1) * shared
        flops += 2 * weights * len(context_lens) + size.attention_flops * sum(context_lens)
        num_bytes += 2 * weights + size.kv_bytes * stored
    return max(flops / best.flops, num_bytes / best.bandwidth)

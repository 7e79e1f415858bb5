"""A roofline model of this machine: its peak rates, and the least time that a load can take."""

import math
import random
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from octavo.bench.loads import Load
from octavo_common import families, gguf_header
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model_files
from octavo_worker.device.resources import usable_cores

CORES = max(1, int(usable_cores()))

_X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx_vnni": ["-mavx2", "-mfma", "-mavxvnni"],
    "avx512": ["-mavx512bw"],
    "avx512_vnni": ["-mavx512vnni"],
    "avx512_bf16": ["-mavx512vnni", "-mavx512bf16"],
    "amx": ["-mavx512vnni", "-mavx512bf16", "-mamx-tile", "-mamx-bf16"],
}


class Ceilings(NamedTuple):
    """The machine's measured peak arithmetic rate and memory bandwidth."""

    instruction_set: str
    flops: float  # per second
    bandwidth: float  # bytes read per second
    int8_ops: float  # per second, or 0 if unknown
    int16_ops: float

    @property
    def float32_flops(self) -> float:
        return self.flops / {"avx512_bf16": 2, "amx": 16}.get(self.instruction_set, 1)

    def product_rate(self, bits: int) -> float:
        """Operations a second with weights of that many bits. 8-bit ones take 16-bit inputs."""
        return {16: self.flops, 8: self.int16_ops}.get(bits, self.int8_ops) or self.flops

    def __str__(self) -> str:
        name = re.search("model name.*: (.*)", Path("/proc/cpuinfo").read_text())
        return (
            f"{CORES} cores of {name[1] if name else 'a processor'}: "
            f"{self.flops / 1e9:.0f} GFLOP/s in {self.instruction_set}, "
            f"{self.int8_ops / 1e9:.0f} and {self.int16_ops / 1e9:.0f} GOP/s in int8 and int16, "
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
    """The sizes that set a model's cost, with one token's experts, and 16-bit keys and values."""

    layer_weights: int  # parameters in all the decoder layers
    head_weights: int  # parameters in the LM head
    attention_flops: int  # between one query token and one key token
    kv_bytes: int  # for one token
    weight_bytes: int
    layer_bits: int = 16  # of most weights
    head_bits: int = 16
    state_floats: int = 0  # in one sequence's recurrent state

    def recurrence_seconds(self, best: Ceilings, tokens: float) -> float:
        """A token decays each float of the state, reads it twice, and adds to it."""
        return 7 * tokens * self.state_floats / best.float32_flops

    def product_seconds(self, best: Ceilings, tokens: float, logits: float) -> float:
        """The least arithmetic time of the layers for `tokens`, and of the head for `logits`."""
        layers = tokens * self.layer_weights / best.product_rate(self.layer_bits)
        return 2 * (layers + logits * self.head_weights / best.product_rate(self.head_bits))

    @classmethod
    def of(cls, model: str, gguf: Path | None = None) -> "ModelSize":
        """With the weights of the `gguf` file, or else with 16-bit ones."""
        config = model_files.read(SchedulerConfig(str(gguf or model))).settings
        family = families.of(config)
        width, layers = config["hidden_size"], range(family.num_layers)
        mixtures = [shape for layer in layers if (shape := family.experts(layer))]
        body = sum(shape.inputs * shape.outputs for shape in family.linears().values())
        body += sum(width * (each.count + 3 * each.inner * each.top_k) for each in mixtures)
        head = width * config["vocab_size"]
        recurrent = config.get("layer_types", []).count("linear_attention")
        head_sizes = (len(layers) - recurrent) * family.head_size(0)
        heads = config["num_attention_heads"], config["num_key_value_heads"]
        size = cls(body, head, *(4 * head_sizes * count for count in heads), 2 * (body + head))
        if recurrent:
            names = "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"
            size = size._replace(state_floats=recurrent * math.prod(map(config.get, names)))
        if not gguf:
            return size
        tensors = gguf_header.read([gguf]).tensors
        output = tensors.get("output.weight", tensors["token_embd.weight"])
        active = mixtures[0].top_k / mixtures[0].count if mixtures else 1
        read = [info for name, info in tensors.items() if name.startswith("blk.")]
        num_bytes = sum(info.size * (active if "_exps" in info.name else 1) for info in read)
        kinds = max(read, key=lambda info: info.size).type, output.type
        layer_bits, head_bits = (int(re.search(r"\d+", kind)[0]) for kind in kinds)
        return size._replace(
            weight_bytes=int(num_bytes) + output.size, layer_bits=layer_bits, head_bits=head_bits
        )


def floor_seconds(load: Load, size: ModelSize, best: Ceilings) -> float:
    """Returns the roofline lower bound on the time to serve `load`.

    The bound is the longer of the load's arithmetic and its memory traffic, because a step can hide
    one behind the other: a prompt's arithmetic behind the decodes' reading of the weights.
    """

    def prefill_seconds(length: int, logits: int) -> float:
        attention = size.attention_flops * length**2 / 2
        seconds = size.product_seconds(best, length, logits) + attention / best.flops
        return seconds + size.recurrence_seconds(best, length)

    shared = load.shared_prefix // 16 * 16  # whole blocks, computed once
    jobs = load.jobs(random.Random())
    seconds = sum(prefill_seconds(len(job.prompt), 1) for job in jobs)
    seconds -= (len(jobs) - 1) * prefill_seconds(shared, 0)
    num_bytes = size.weight_bytes
    for num_generated in range(1, max(job.max_tokens for job in jobs)):
        context_lens = [
            len(job.prompt) + num_generated for job in jobs if job.max_tokens > num_generated
        ]
        stored = sum(context_lens) - (len(context_lens) - 1) * shared
        seconds += size.product_seconds(best, len(context_lens), len(context_lens))
        seconds += size.attention_flops * sum(context_lens) / best.flops
        seconds += size.recurrence_seconds(best, len(context_lens))
        num_bytes += size.weight_bytes + size.kv_bytes * stored
        num_bytes += 4 * size.state_floats * len(context_lens)
    return max(seconds, num_bytes / best.bandwidth)

"""Times a mixture of experts on a real server, beside the floor for its active weights."""

import argparse
import random
import statistics
from contextlib import ExitStack

import torch

from benchmarks import engines, hardware
from octavo.bench.loads import LOADS, Load
from octavo_kernels.cpu import numerics

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CASES = {"single": LOADS["single"], "single-long": Load([(5, 700)]), "prefill": LOADS["prefill"]}
SCALE_BYTES = 2 / 32  # for each weight that `--quantization` rounds


def active_size(model: str, bits: int) -> hardware.ModelSize:
    """With weights of that many bits. A quantised head has 8."""
    size = hardware.ModelSize.of(model)
    if bits == 16:
        return size
    body, head = size.layer_weights, size.head_weights
    num_bytes = body * bits / 8 + head + (body + head) * SCALE_BYTES
    return size._replace(weight_bytes=int(num_bytes), layer_bits=bits, head_bits=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="in bfloat16, with experts in every layer")
    parser.add_argument("--loads", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    instruction_set = numerics.choose(torch.bfloat16).instruction_set
    rng = random.Random(0)
    with ExitStack() as stack:
        timed = {}
        for bits in (16, 8, 4):
            settings = {
                "kv_cache_size": "1GiB",
                "quantization": {16: "none"}.get(bits, f"int{bits}"),
            }
            timed[bits] = engines.octavo(
                stack.enter_context(engines.serving(options.model, **settings))
            )
        for case in options.loads:
            load = CASES[case]
            ceilings, runs = [], []
            for _ in range(options.repeats):
                ceilings.append(hardware.measure_ceilings(instruction_set))
                runs.append([run(load.jobs(rng)) for run in timed.values()])
            # Noise can only lower a bandwidth.
            best = max(ceilings, key=lambda each: each.bandwidth)
            print(f"{case}, {options.model}, on {best}")
            count = sum(prompt if case == "prefill" else output for prompt, output in load.lengths)
            for bits, seconds in zip(timed, zip(*runs, strict=True), strict=True):
                median = statistics.median(seconds)
                floor = hardware.floor_seconds(load, active_size(options.model, bits), best)
                each = " ".join(f"{count / taken:.1f}" for taken in seconds)
                print(
                    f"  {bits:2} bits{count / median:8.1f} tokens/s, "
                    f"{floor / median:.0%} of the floor's rate ({each})",
                    flush=True,
                )


if __name__ == "__main__":
    main()

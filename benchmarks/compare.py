"""Compares Octavo's throughput on the standard loads with other engines and the roofline."""

import argparse
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from benchmarks import engines, hardware
from octavo.bench.loads import LOADS, Load
from octavo_kernels.cpu import numerics
from octavo_scheduler.config import DEFAULT_MODEL

# The extra cases use other lengths, to show that nothing is tuned to the standard loads.
CASES = LOADS | {
    "single-long": Load([(700, 150)]),
    "chat-short": Load(
        [(prompt // 3, output // 5) for prompt, output in LOADS["chat"].lengths[:20]]
    ),
    "prefill-short": Load([(150, 1)] * 13),
    "prefill-long": Load([(8000, 1)]),
}
VARIANTS = {  # of Octavo: the server's options, and the requests' settings
    "default": ({}, {}),
    "float32": ({"compute_dtype": "float32"}, {}),
    "avx2": ({"instruction_set": "avx2"}, {}),
    "sampling": ({}, {"temperature": 0.8, "top_p": 0.95}),
}
OPENVINO = ["openvino:default", "openvino:float32"]
# BF16 is what its converter makes of these models by default.
LLAMA_CPP = [f"llama.cpp:{weights}" for weights in ("BF16", "F16", "F32", "Q8_0", "Q4_0")]
OTHERS = [*(f"octavo:{name}" for name in VARIANTS if name != "default"), *OPENVINO, *LLAMA_CPP]
BASELINES = {  # what each kind of load is compared with
    "single": ["octavo:float32", *LLAMA_CPP, *OPENVINO],
    "chat": ["octavo:float32", "octavo:sampling", *OPENVINO],
    "prefill": ["octavo:float32", *OPENVINO],
    "prefix": ["octavo:float32", *OPENVINO],
}


@contextmanager
def octavo(model: str, variant: str) -> Iterator[engines.Engine]:
    options, settings = VARIANTS[variant]
    # Room for any load, and for several engines at once.
    with engines.serving(model, kv_cache_size="3GiB", **options) as address:
        yield engines.octavo(address, **settings)


def start(name: str, model: str, load: Load) -> AbstractContextManager[engines.Engine]:
    engine, variant = name.split(":")
    if engine == "llama.cpp":
        return engines.llama_cpp(model, variant, load)
    return {"octavo": octavo, "openvino": engines.openvino}[engine](model, variant)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a bfloat16 Llama on the Hub")
    parser.add_argument("--loads", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", nargs="*", choices=OTHERS, help="in place of the usual ones")
    options = parser.parse_args()

    size = hardware.ModelSize.of(options.model)
    arithmetic = {
        "octavo:default": numerics.choose(torch.bfloat16),
        "octavo:float32": numerics.choose(torch.bfloat16, compute_dtype=torch.float32),
    }
    print(f"Octavo's default here: {arithmetic['octavo:default']}")
    rng = random.Random(0)
    for case in options.loads:
        load = CASES[case]
        kind = case.partition("-")[0]
        names = [
            "octavo:default",
            *(BASELINES[kind] if options.against is None else options.against),
        ]
        if len(set(arithmetic.values())) == 1:
            names = [name for name in names if name != "octavo:float32"]
        ceilings = {
            name: hardware.measure_ceilings(arithmetic[name].instruction_set)
            for name in names
            if name in arithmetic
        }
        count = sum(prompt if kind == "prefill" else output for prompt, output in load.lengths)
        rates = defaultdict(list)
        with ExitStack() as stack:
            timed = {name: stack.enter_context(start(name, options.model, load)) for name in names}
            for _ in range(options.repeats):
                for name, seconds_for in timed.items():
                    rates[name].append(count / seconds_for(load.jobs(rng)))  # new ids each time

        print(f"{case}, {options.model}")
        for name, each in rates.items():
            median = statistics.median(each)
            runs = " ".join(f"{rate:.1f}" for rate in each)
            ratio = statistics.median(rates["octavo:default"]) / median
            print(f"  {name:17}{median:8.1f} tokens/s, Octavo {ratio:.2f} x ({runs})", flush=True)
            if best := ceilings.get(name):
                share = median * hardware.floor_seconds(load, size, best) / count
                print(f"  {'':17}{share:8.0%} of the floor's rate, on {best}")


if __name__ == "__main__":
    main()

"""Compares Octavo's throughput on the standard loads with other engines and the roofline."""

import argparse
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import torch

from benchmarks import engines, hardware
from octavo.bench.loads import LOADS, Load
from octavo_common import quantization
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
    **{name: ({"quantization": name}, {}) for name in quantization.ON_LOAD},
    **{name: ({}, {}) for name in engines.GGUF_FILES},  # from llama.cpp's own file
    "Q4_0+int8": ({"kv_cache_dtype": "int8"}, {}),
}
OPENVINO = ["openvino:default", "openvino:float32"]
LLAMA_CPP = [f"llama.cpp:{weights}" for weights in ("F16", "F32", *engines.GGUF_FILES)]
PEERS = [*OPENVINO, "openvino:int8", "openvino:int4", *LLAMA_CPP]
OTHERS = [*(f"octavo:{name}" for name in VARIANTS), *PEERS]
BASELINES = {  # what each kind of load is compared with
    "single": ["octavo:float32", *LLAMA_CPP, *OPENVINO],
    "chat": ["octavo:float32", "octavo:sampling", *OPENVINO],
    "prefill": ["octavo:float32", *OPENVINO],
    "prefix": ["octavo:float32", *OPENVINO],
}


def gguf_of(model: str, variant: str) -> Path | None:
    weights = variant.partition("+")[0]
    return engines.gguf_file(model, weights) if weights in engines.GGUF_FILES else None


def floor_seconds(model: str, variant: str, load: Load) -> tuple[float, hardware.Ceilings] | None:
    """That of one of Octavo's variants, if the roofline covers it, and the rates just measured."""
    gguf = gguf_of(model, variant)
    if variant not in ("default", "float32", *engines.GGUF_FILES):
        return None
    compute_dtype = None if variant != "float32" else torch.float32
    chosen = numerics.choose(torch.bfloat16, compute_dtype=compute_dtype)
    best = hardware.measure_ceilings(chosen.instruction_set)
    return hardware.floor_seconds(load, hardware.ModelSize.of(model, gguf), best), best


@contextmanager
def octavo(model: str, variant: str) -> Iterator[engines.Engine]:
    options, settings = VARIANTS[variant]
    # Room for any load, and for several engines at once.
    source = str(gguf_of(model, variant) or model)
    with engines.serving(source, kv_cache_size="3GiB", **options) as address:
        yield engines.octavo(address, **settings)


def start(name: str, model: str, load: Load) -> AbstractContextManager[engines.Engine]:
    engine, variant = name.split(":")
    if engine == "llama.cpp":
        return engines.llama_cpp(model, variant, load)
    return {"octavo": octavo, "openvino": engines.openvino}[engine](model, variant)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a bfloat16 Llama on the Hub, or one of peers/random_models.py",
    )
    parser.add_argument("--loads", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--octavo", nargs="+", choices=VARIANTS, default=["default"], help="the variants to rate"
    )
    parser.add_argument(
        "--against", nargs="*", choices=[*OTHERS, "all"], help="in place of the usual ones"
    )
    options = parser.parse_args()

    default = numerics.choose(torch.bfloat16)
    print(f"Octavo's default here: {default}")
    rated = [f"octavo:{variant}" for variant in options.octavo]
    rng = random.Random(0)
    for case in options.loads:
        load = CASES[case]
        kind = case.partition("-")[0]
        against = BASELINES[kind] if options.against is None else options.against
        names = [*rated, *(PEERS if "all" in against else []), *(n for n in against if n != "all")]
        if default.compute_dtype == torch.float32:
            names = [name for name in names if name != "octavo:float32"]
        floors = {
            name: floor_seconds(options.model, name.removeprefix("octavo:"), load) for name in names
        }
        count = sum(prompt if kind == "prefill" else output for prompt, output in load.lengths)
        rates = defaultdict(list)
        with ExitStack() as stack:
            timed = {name: stack.enter_context(start(name, options.model, load)) for name in floors}
            for _ in range(options.repeats):
                for name, seconds_for in timed.items():
                    rates[name].append(count / seconds_for(load.jobs(rng)))  # new ids each time

        print(f"{case}, {options.model}; the ratios are of {', '.join(rated)}")
        medians = {name: statistics.median(each) for name, each in rates.items()}
        for name, median in medians.items():
            runs = " ".join(f"{rate:.1f}" for rate in rates[name])
            ratios = ", ".join(
                f"{medians[each] / median:.2f} x" for each in rated if each in medians
            )
            print(f"  {name:18}{median:8.1f} tokens/s, Octavo {ratios} ({runs})", flush=True)
            if floor := floors[name]:
                print(
                    f"  {'':18}{median * floor[0] / count:8.0%} of the floor's rate, on {floor[1]}"
                )


if __name__ == "__main__":
    main()

"""Compares Octavo's throughput on the standard loads with other engines and the roofline."""

import argparse
import random
import statistics
from collections import defaultdict
from contextlib import ExitStack

from benchmarks import engines, hardware
from octavo.bench.loads import LOADS, Load
from octavo_scheduler.config import DEFAULT_MODEL

# The extra cases use other lengths, to show that nothing is tuned to the standard loads.
CASES = LOADS | {
    "single-long": Load([(700, 150)]),
    "chat-short": Load(
        [(prompt // 3, output // 5) for prompt, output in LOADS["chat"].lengths[:20]]
    ),
    "prefill-short": Load([(150, 1)] * 13),
}
BASELINES = {  # what each kind of load is compared with; the peer listed is the fastest one
    "single": ["llama.cpp"],
    "chat": ["OpenVINO", "Octavo, sampling"],
    "prefill": ["OpenVINO"],
    "prefix": [],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama model on the Hub")
    parser.add_argument("--loads", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", nargs="*", choices=["llama.cpp", "OpenVINO"])
    options = parser.parse_args()

    size = hardware.ModelSize.of(options.model)
    rng = random.Random(0)
    for name in options.loads:
        load = CASES[name]
        kind = name.partition("-")[0]
        ceilings = hardware.measure_ceilings()
        rates = defaultdict(list)
        count = sum(prompt if kind == "prefill" else output for prompt, output in load.lengths)
        with ExitStack() as stack:
            address = stack.enter_context(engines.serving(options.model))
            timed = {"Octavo": engines.octavo(address)}
            for baseline in BASELINES[kind] if options.against is None else options.against:
                if baseline == "OpenVINO":
                    timed[baseline] = stack.enter_context(engines.openvino(options.model))
                elif baseline == "llama.cpp":
                    slots = len(load.lengths)
                    timed[baseline] = stack.enter_context(engines.llama_cpp(options.model, slots))
                else:
                    timed[baseline] = engines.octavo(address, temperature=0.8, top_p=0.95)
            for _ in range(options.repeats):
                for engine, seconds_for in timed.items():
                    rates[engine].append(count / seconds_for(load.jobs(rng)))  # new ids each time
        rates["floor"] = [count / hardware.floor_seconds(load, size, ceilings)]

        print(f"{name}, {options.model}, on {ceilings}")
        for engine, each in rates.items():
            median = statistics.median(each)
            runs = " ".join(f"{rate:.1f}" for rate in each)
            ratio = statistics.median(rates["Octavo"]) / median
            print(f"  {engine:17}{median:7.1f} tokens/s, Octavo {ratio:.2f} x ({runs})", flush=True)


if __name__ == "__main__":
    main()

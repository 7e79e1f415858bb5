"""Times Octavo and its peers in turn on the standard loads, beside the hardware's floor."""

import argparse
import random
import statistics
from collections import defaultdict
from contextlib import ExitStack

from benchmarks import engines, hardware
from octavo.bench.loads import LOADS, Load
from octavo_scheduler.config import DEFAULT_MODEL

# Other lengths, to show that nothing is tuned to the standard ones.
CASES = LOADS | {
    "single-long": Load([(700, 150)]),
    "chat-short": Load(
        [(prompt // 3, output // 5) for prompt, output in LOADS["chat"].lengths[:20]]
    ),
    "prefill-short": Load([(150, 1)] * 13),
}
RIVALS = {  # the fastest peer on each kind of load
    "single": ["llama.cpp"],
    "chat": ["OpenVINO", "Octavo, sampling"],
    "prefill": ["OpenVINO"],
    "prefix": [],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama's Hugging Face name")
    parser.add_argument("--loads", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", nargs="*", choices=["llama.cpp", "OpenVINO"])
    options = parser.parse_args()

    size, rng = hardware.ModelSize.of(options.model), random.Random(0)
    for name in options.loads:
        load, kind = CASES[name], name.partition("-")[0]
        ceilings, rates = hardware.measure_ceilings(), defaultdict(list)
        count = sum(lengths[kind != "prefill"] for lengths in load.lengths)
        with ExitStack() as stack:
            address = stack.enter_context(engines.serving(options.model))
            timed = {"Octavo": engines.octavo(address)}
            for rival in RIVALS[kind] if options.against is None else options.against:
                if rival == "OpenVINO":
                    timed[rival] = stack.enter_context(engines.openvino(options.model))
                elif rival == "llama.cpp":
                    slots = len(load.lengths)
                    timed[rival] = stack.enter_context(engines.llama_cpp(options.model, slots))
                else:
                    timed[rival] = engines.octavo(address, temperature=0.8, top_p=0.95)
            for _ in range(options.repeats):
                for engine, seconds_for in timed.items():
                    rates[engine].append(count / seconds_for(load.jobs(rng)))  # new ids each time
        rates["floor"] = [count / hardware.floor_seconds(load, size, ceilings)]

        print(f"{name}, {options.model}, on {ceilings}")
        for engine, each in rates.items():
            median, runs = statistics.median(each), " ".join(f"{rate:.1f}" for rate in each)
            ratio = statistics.median(rates["Octavo"]) / median
            print(f"  {engine:17}{median:7.1f} tokens/s, Octavo {ratio:.2f} x ({runs})", flush=True)


if __name__ == "__main__":
    main()

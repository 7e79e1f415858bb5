"""Measures the triton back end beside its card's own ceilings, on random weights."""

import argparse

import torch

from benchmarks.gpu import attention, steps, sweep
from benchmarks.gpu.bench import Bench

PARTS = {"attention": attention.report, "steps": steps.report, "sweep": sweep.report}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--toy", action="store_true", help="only check that the benchmarks run")
    options = parser.parse_args()
    if not torch.cuda.is_available() and not options.toy:
        raise SystemExit("No GPU found.")
    bench = Bench(is_toy=options.toy, deterministic=options.deterministic)
    print(bench.backend.numerics)
    if options.toy:
        print("These are toy sizes, whatever a row is called. Their times mean nothing.")
    copy = f"{bench.bandwidth / 1e9:.0f} GB/s"
    print(f"Ceilings: copy {copy}, products {bench.flops / 1e12:.0f} TFLOP/s")
    for name in [options.only] if options.only else PARTS:
        PARTS[name](bench)


if __name__ == "__main__":
    main()

"""Measures the triton back end beside its card's own ceilings, on random weights."""

import argparse
from functools import partial

import structlog
import torch

from benchmarks.gpu import attention, layers, recurrence, serve, steps, sweep
from benchmarks.gpu.bench import Bench

PARTS = {
    each.__name__.rpartition(".")[2]: each.report
    for each in (attention, recurrence, layers, steps, serve, sweep)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--servers", nargs="+", choices=serve.SERVERS, default=list(serve.SERVERS))
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--toy", action="store_true", help="only check that the benchmarks run")
    options = parser.parse_args()
    if not torch.cuda.is_available() and not options.toy:
        raise SystemExit("No GPU found.")
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    bench = Bench(is_toy=options.toy, deterministic=options.deterministic)
    print(bench.backend.numerics)
    if options.toy:
        print("These are toy sizes, whatever a row is called. Their times mean nothing.")
    copy = f"{bench.bandwidth / 1e9:.0f} GB/s"
    print(f"Ceilings: copy {copy}, products {bench.flops / 1e12:.0f} TFLOP/s")
    parts = PARTS | {"serve": partial(serve.report, names=options.servers)}
    for name in [options.only] if options.only else PARTS:
        parts[name](bench)


if __name__ == "__main__":
    main()

"""Disturbs a fleet for ten minutes, and checks each answer and the scheduler's memory."""

import argparse
import tempfile
from pathlib import Path

from tests.chaos.fleet import run

MOST_GROWTH_MB = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--scheduler-kills", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = run(Path(folder), options.seconds, options.scheduler_kills, options.seed)
    print(dict(counts))
    if counts["memory_growth_mb"] > MOST_GROWTH_MB:
        raise SystemExit("the scheduler's memory grew")


if __name__ == "__main__":
    main()

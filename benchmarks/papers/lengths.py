"""Synthetic loads with the lengths that the papers describe."""

import random

from octavo.bench.loads import Job, Load

SHAREGPT, ALPACA = (161, 338), (19, 58)  # the mean tokens in a prompt, and in its answer


def log_normal(means: tuple[int, int], count: int) -> list[Job]:
    rng = random.Random(0)

    def lengths(mean: int) -> list[int]:
        drawn = [rng.lognormvariate(0, 0.8) for _ in range(count)]
        scale = mean * count / sum(drawn)
        return [min(1024, max(4, round(each * scale))) for each in drawn]

    return Load(list(zip(*map(lengths, means), strict=True))).jobs(rng)


def exponential(prompt: int, mean: int, cap: int, count: int) -> list[Job]:
    """An answer's length is drawn again if it is above `cap`. Each call has new ids."""
    rng, outputs = random.Random(0), []
    while len(outputs) < count:
        if (length := 1 + int(rng.expovariate(1 / mean))) <= cap:
            outputs.append(length)
    return Load([(prompt, length) for length in outputs]).jobs(random.Random())

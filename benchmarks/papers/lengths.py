"""Synthetic loads with the lengths that the papers describe."""

import random

from octavo.bench.loads import Job, Load

# Mean (prompt, output) lengths in tokens.
SHAREGPT = (161, 338)
ALPACA = (19, 58)


def log_normal(means: tuple[int, int], count: int) -> list[Job]:
    """Makes jobs with log-normal lengths around the (prompt, output) `means`, from 4 to 1,024."""
    rng = random.Random(0)

    def lengths(mean: int) -> list[int]:
        drawn = [rng.lognormvariate(0, 0.8) for _ in range(count)]
        scale = mean * count / sum(drawn)
        return [min(1024, max(4, round(each * scale))) for each in drawn]

    return Load(list(zip(*map(lengths, means), strict=True))).jobs(rng)


def exponential(prompt: int, mean: int, cap: int, count: int) -> list[Job]:
    """Makes jobs with a fixed prompt length, and exponential output lengths of at most `cap`.

    A length above `cap` is drawn again. Every call gives the same lengths, but new token ids.
    """
    rng = random.Random(0)
    outputs = []
    while len(outputs) < count:
        if (length := 1 + int(rng.expovariate(1 / mean))) <= cap:
            outputs.append(length)
    return Load([(prompt, length) for length in outputs]).jobs(random.Random())

"""A small task for lm-evaluation-harness that needs no download: sums of two digits."""

from itertools import product

from datasets import Dataset


def questions(**_: object) -> dict[str, Dataset]:
    rows = [
        {"text": f"1 + 1 = 2\n{a} + {b} =", "options": [str(a + b + off) for off in (0, 1, -1, 2)]}
        for a, b in product(range(2, 10), repeat=2)
    ]
    return {"test": Dataset.from_list(rows)}

"""What shared blocks save: parallel sampling, beam search, a common prefix, a long chat."""

import random
from pydoc_data.topics import topics

from matplotlib.axes import Axes
from transformers import AutoTokenizer

from benchmarks import engines, kernels
from benchmarks.papers import figures, lengths
from benchmarks.papers.simulation import Outcome, simulate
from octavo import Client
from octavo.bench.loads import Job, Load
from octavo_scheduler.config import DEFAULT_MODEL
from octavo_scheduler.params import BeamParams

WIDTHS = (2, 4, 6)
PREFIXES = (80, 341)
TURNS = range(1, 9)
DATA = {"Alpaca": lengths.ALPACA, "ShareGPT": lengths.SHAREGPT}
NAN = float("nan")


def saved(outcome: Outcome) -> float:
    return 100 * (1 - outcome.blocks_used / outcome.blocks_unshared)


def parallel_sampling(axes: Axes) -> None:
    """What it shares depends only on the lengths, so it needs no model."""
    shares = {
        name: [saved(simulate(lengths.log_normal(means, 200), n=width)) for width in WIDTHS]
        for name, means in DATA.items()
    }
    shares |= {"Alpaca, published": [6.1, NAN, 9.8], "ShareGPT, published": [16.2, NAN, 30.5]}
    figures.lines(
        axes, "Simulated: parallel sampling", ("choices", WIDTHS), "% of blocks saved", shares
    )


def beam_search(axes: Axes) -> None:
    """Where beams part depends on the model, so the real one continues pages of Python's manual."""
    rank = kernels.load_rank(DEFAULT_MODEL)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    pages = [
        tokenizer.encode(text[:6000]) for _, text in sorted(topics.items()) if len(text) > 3000
    ]
    shares: dict[str, list[float]] = {name: [] for name in DATA}
    for (name, means), count in zip(DATA.items(), (12, 4), strict=True):
        shapes = zip(lengths.log_normal(means, count), pages, strict=False)
        jobs = [Job(page[: len(job.prompt)], job.max_tokens) for job, page in shapes]
        for width in WIDTHS:
            beam = BeamParams(width, width)
            outcome = simulate(jobs, execute=lambda step: rank.start(step).result(), beam=beam)
            shares[name].append(saved(outcome))
    shares |= {"Alpaca, published": [37.6, NAN, 55.2], "ShareGPT, published": [44.3, NAN, 66.3]}
    figures.lines(axes, "Measured: beam search", ("width", WIDTHS), "% of blocks saved", shares)


def shared_prefix(axes: Axes, cached: str, plain: str) -> None:
    rates = [engines.rates_in_turn(Load([(24, 32)] * 16, p), cached, plain) for p in PREFIXES]
    gains = {
        "over no prefix cache": [sharing / alone for sharing, alone in rates],
        "published, over Orca": [1.67, 3.58],
    }
    title = "Measured: 16 requests with one prefix"
    figures.bars(axes, title, ("its tokens", PREFIXES), "times the throughput", gains)


def long_chat(axes: Axes, cached: str, plain: str) -> None:
    waits: dict[str, list[float]] = {"with the prefix cache": [], "without it": []}
    for address, each in zip((cached, plain), waits.values(), strict=True):
        history: list[int] = []
        with Client(address) as client:
            for job in Load([(60, 60)] * len(TURNS)).jobs(random.Random(0)):
                history += job.prompt
                reply = client.generate(history, max_tokens=60, temperature=0, ignore_eos=True)
                history += reply.choices[0].token_ids
                each.append(1000 * reply.timings.first_token)
    title = "Measured: a chat of 60 tokens each way"
    figures.lines(axes, title, ("turn", TURNS), "ms to the first token", waits)


def main() -> None:
    with figures.panels("sharing", 2, 2) as axes:
        parallel_sampling(next(axes))
        beam_search(next(axes))
        with (
            engines.serving(DEFAULT_MODEL) as cached,
            engines.serving(DEFAULT_MODEL, enable_prefix_caching=False) as plain,
        ):
            shared_prefix(next(axes), cached, plain)
            long_chat(next(axes), cached, plain)


if __name__ == "__main__":
    main()

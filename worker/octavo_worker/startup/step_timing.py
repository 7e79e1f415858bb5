"""Times steps of a few sizes as a worker starts, so that the scheduler knows what a draft costs."""

import time

import numpy as np

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_worker.execution.runner import Runner
from octavo_worker.startup.warm_up import prompt_step

_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_SLOWEST = 2.5  # times the fastest step. Past that, a step's time is in proportion to its rows
_ROUNDS = 3
_ENOUGH_SECONDS = 3.0  # after which no further round starts
_TOO_LONG_SECONDS = 10.0  # after which no larger step starts


def time_steps(runner: Runner, max_rows: int, block_size: int, vocab_size: int) -> dict[int, float]:
    """Returns a step's best time in seconds, by its number of rows. The KV cache must be empty."""
    spent = 0.0

    def run(rows: int) -> float:
        nonlocal spent
        step = _step(rows, block_size, runner.num_groups, vocab_size)
        if count := runner.cache.state_blocks:
            blocks = np.arange(1, 1 + count, dtype=np.int32).tobytes()
            step.state_changes.add(blocks=blocks, commit=1)  # the other rows are a draft's
        began = time.perf_counter_ns()
        runner.start(step).result()
        nanoseconds = time.perf_counter_ns() - began
        # The ranks agree on one time, so that they go on to run the same steps.
        taken = runner.shard.all_reduce_min(nanoseconds, runner.last_tokens.device) / 1e9
        spent += taken
        return taken

    def run_twice(rows: int) -> float:
        """The first step of a size also records or compiles its kernels."""
        return min(run(rows), run(rows))

    seconds: dict[int, float] = {}
    for rows in (each for each in _SIZES if each <= max_rows):
        seconds[rows] = run_twice(rows)
        is_past_knee = rows > 4 and seconds[rows] > _SLOWEST * min(seconds.values())
        if is_past_knee or spent > _TOO_LONG_SECONDS:
            break
    for _ in range(_ROUNDS):
        if spent < _ENOUGH_SECONDS:
            seconds = {rows: min(taken, run(rows)) for rows, taken in seconds.items()}
    runner.start(Step(released=bytes(4))).result()
    # Noise only adds time, and more rows never take less.
    return {rows: min(t for more, t in seconds.items() if more >= rows) for rows in seconds}


def _step(rows: int, block_size: int, num_groups: int, vocab_size: int) -> Step:
    """One sequence's chunk with a sample on each row, as when a draft is verified."""
    step = prompt_step(1, rows, block_size, num_groups)
    # Equal tokens would choose the same experts, and so take less time than real ones.
    step.token_ids = np.random.default_rng(0).integers(vocab_size, size=rows, dtype="i4").tobytes()
    step.samples = wire.pack_samples(
        wire.Sample(row=i, temperature=1, draw=0.5) for i in range(rows)
    )
    return step

"""The real loader, core and runner in this process, for tests of many checkpoints."""

import os
import sys
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

from octavo_scheduler.adapter_room import Room
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.engine.fleet import handshake
from octavo_scheduler.frontend import draft_model, model
from octavo_scheduler.frontend.adapters import reader
from octavo_scheduler.params import LogitBias, Params, SamplingParams
from octavo_worker import rank_group
from octavo_worker.config import WorkerConfig
from octavo_worker.device.shard import Shard
from octavo_worker.rank import Rank
from octavo_worker.rank_group import RankGroup
from octavo_worker.startup import devices
from octavo_worker.step_queue import StepQueue
from tests.support import emulation, quick_interpreter
from tests.support.core_driver import CoreDriver

_DEFAULTS = {"num_blocks": 64, "kv_cache_dtype": "float32", "device": "cpu"}


@contextmanager
def two_ranks(**options):
    """Rank 0 is in this process. Workers may use them one after another, as for a new scheduler."""
    config = WorkerConfig(**_DEFAULTS | options, tensor_parallel_size=2)
    with (
        mock.patch.object(
            rank_group, "_COMMAND", [quick_interpreter.__name__, *rank_group._COMMAND]
        ),
        mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)),
        rank_group.start(config) as ranks,
    ):
        yield ranks


class StepLoop:
    """Stands in for a worker's link and its loop. Time passes only while a result is awaited."""

    def __init__(self, ranks, vocab_size):
        self._queue = StepQueue(ranks, vocab_size)
        self._results = deque()  # a list for each unanswered step, which its result goes in

    def start(self, message):
        """Takes a step or late masks. For a step, it returns an object that has `result()`."""
        self._queue.add(message)
        while self._queue.advance():
            pass
        if message.HasField("step"):
            self._results.append(box := [])
            return SimpleNamespace(result=partial(self._await, box))
        return None

    def _await(self, box):
        while not box:
            if result := self._queue.take_result():
                self._results.popleft().append(result)
            elif not self._queue.advance() and self._queue.is_overdue():
                self._queue.stop_waiting()
        return box[0]


def params(count, logprobs=True, n=1, adapter=None, **sampling):
    sampling["logit_bias"] = LogitBias.pack(sampling.get("logit_bias", {}))
    sampling = SamplingParams(**{"temperature": 0} | sampling)
    return Params(count, sampling=sampling, logprobs=logprobs, n=n, adapter=adapter)


class Worker(CoreDriver):
    def __init__(
        self,
        folder,
        *,
        tokenizer=None,
        quantization=None,
        scheduler=None,
        ranks=None,
        checked=False,
        **options,
    ):
        """`scheduler` has more of the scheduler's options. Without any, speculation is off.

        `ranks` is from `two_ranks`, which then has the worker's options. Those ranks always check
        their kernels as they start; in Triton's interpreter, a lone one does so only if `checked`.
        """
        settings = {"tokenizer": tokenizer and str(tokenizer), "quantization": quantization}
        settings |= scheduler or {"speculation": "off"}
        self._scheduler = SchedulerConfig(model=str(folder), max_num_seqs=8, **settings)
        self.served = model.load(self._scheduler)
        draft = draft_model.load(self._scheduler, self.served)
        config = WorkerConfig(**_DEFAULTS | options)
        group = ranks or RankGroup(Rank(config, devices.choose(config)[0], Shard()))
        self.rank = group.own
        self.assignment = handshake.assignment(self._scheduler, self.served.spec, draft)
        with nullcontext() if checked or ranks else emulation.unchecked():
            self.ready = group.prepare(self.assignment)
        self.ranks = StepLoop(group, self.assignment.model.vocab_size)

    def adapter(self, folder):
        spec = self.served.spec
        return reader.read(reader.find(str(folder), Room(), spec), spec)

    def generate(self, prompt, count):
        """Greedy tokens, and their logprobs."""
        return self.run([(prompt, params(count))])[0]

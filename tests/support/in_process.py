"""The real loader, core and runner in this process, for tests of many checkpoints."""

from contextlib import contextmanager, nullcontext
from unittest import mock

from octavo_common.protos.worker_pb2 import ToWorker
from octavo_scheduler.adapter_room import Room
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.engine.fleet import handshake
from octavo_scheduler.frontend import draft_model, model
from octavo_scheduler.frontend.adapters import reader
from octavo_scheduler.params import LogitBias, Params, SamplingParams
from octavo_worker.config import WorkerConfig
from octavo_worker.execution import rank_group
from octavo_worker.execution.rank import Rank
from octavo_worker.execution.rank_group import RankGroup
from octavo_worker.execution.shard import Shard
from octavo_worker.loading import devices
from tests.support import emulation
from tests.support.core_driver import CoreDriver
from tests.support.quick_interpreter import hasten

_DEFAULTS = {"num_blocks": 64, "kv_cache_dtype": "float32", "device": "cpu"}


@contextmanager
def two_ranks(**options):
    """Rank 0 is in this process. Workers may use them one after another, as for a new scheduler."""
    config = WorkerConfig(**_DEFAULTS | options, tensor_parallel_size=2)
    with (
        mock.patch.object(rank_group, "_run_other_rank", _run_other_rank),
        rank_group.start(config) as ranks,
    ):
        yield ranks


def _run_other_rank(*arguments):
    """A spawned process has none of this process's patches."""
    hasten()
    rank_group._run_other_rank(*arguments)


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
        self.ranks = ranks or RankGroup(Rank(config, devices.choose(config)[0], Shard()), [])
        self.rank = self.ranks._own
        self.assignment = handshake.assignment(self._scheduler, self.served.spec, draft)
        with nullcontext() if checked or ranks else emulation.unchecked():
            self.ready = self.ranks.prepare(ToWorker(assignment=self.assignment))

    def adapter(self, folder):
        return reader.read(reader.find(str(folder), Room()), self.served.spec)

    def generate(self, prompt, count):
        """Greedy tokens, and their logprobs."""
        return self.run([(prompt, params(count))])[0]

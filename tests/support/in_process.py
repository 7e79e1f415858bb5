"""The real loader, core and runner in this process, for tests of many checkpoints."""

from octavo_common.protos.worker_pb2 import Assignment
from octavo_scheduler import model
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.limits import Limits
from octavo_scheduler.core.params import Params, SamplingParams
from octavo_scheduler.core.scheduler import Scheduler
from octavo_worker import devices
from octavo_worker.config import WorkerConfig
from octavo_worker.rank import Rank
from octavo_worker.shard import Shard


class Worker:
    def __init__(self, folder, **options):
        spec = model.load(SchedulerConfig(model=str(folder))).spec
        config = WorkerConfig(**{"num_blocks": 64, "kv_cache_dtype": "float32"} | options)
        self.rank = Rank(config, devices.choose(config)[0], Shard())
        self.ready = self.rank.prepare(Assignment(model=spec, block_size=16, max_num_seqs=8))

    def generate(self, prompt, count):
        """Greedy tokens, and their logprobs."""
        core, events = Scheduler(), []
        core.add_worker("w", Limits(self.ready.num_blocks, 16, 8, 100))
        core.add("r", prompt, Params(count, sampling=SamplingParams(temperature=0), logprobs=True))
        while steps := core.plan():
            for worker, step in steps:
                events += core.apply(worker, self.rank.run(step.message()))
        return [event.token_id for event in events], [event.logprobs[0][1] for event in events]

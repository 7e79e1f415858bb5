"""The admin service's view of the server: its model, its rates, its teams and its workers."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

from octavo_common.protos import admin_pb2 as pb
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.engine.fleet.fleet import Worker
from octavo_scheduler.engine.metrics import Metrics
from octavo_scheduler.messages import AdapterInfo

_RATE_SECONDS = 10


class Stats:
    """Makes `GetStatsResponse`, and keeps the samples that its rates come from."""

    def __init__(
        self,
        config: SchedulerConfig,
        quantization: str,
        state_dir: Path | None,
        core: Scheduler,
        metrics: Metrics,
    ) -> None:
        self._settled = pb.GetStatsResponse(
            model=config.served_names[0],
            version=version("octavo"),
            quantization=quantization,
            state_dir=str(state_dir or ""),
        )
        self._core = core
        self._metrics = metrics
        self._samples = deque([(time.monotonic(), metrics.totals)])

    def sample(self) -> None:
        self._samples.append((now := time.monotonic(), self._metrics.totals))
        while now - self._samples[1][0] >= _RATE_SECONDS:
            self._samples.popleft()

    def report(
        self, workers: Iterable[Worker], adapters: Mapping[str, AdapterInfo]
    ) -> pb.GetStatsResponse:
        core = self._core
        then, before = self._samples[0]
        prompt, generation, requests = (
            max(0, total - earlier) / (time.monotonic() - then)
            for total, earlier in zip(self._metrics.totals, before, strict=True)
        )
        stats = pb.GetStatsResponse(
            num_waiting=len(core.queue),
            num_preemptions=core.counts["preemptions"],
            num_swaps=core.counts["swaps"],
            num_migrations=core.counts["migrations"],
            prompt_tokens_per_second=prompt,
            generation_tokens_per_second=generation,
            requests_per_second=requests,
            teams=self._metrics.teams.stats(),
        )
        stats.MergeFrom(self._settled)
        _add_workers(stats, core, workers, adapters)
        return stats


def _add_workers(
    stats: pb.GetStatsResponse,
    core: Scheduler,
    workers: Iterable[Worker],
    adapters: Mapping[str, AdapterInfo],
) -> None:
    for worker in workers:
        row = stats.workers.add(
            id=worker.id,
            pid=worker.hello.pid,
            host=worker.hello.host,
            backend=worker.ready.backend,
            state=pb.WORKER_STATE_LOADING,
        )
        if state := core.workers.get(worker.id):
            row.state = pb.WORKER_STATE_DRAINING if state.is_draining else pb.WORKER_STATE_READY
            row.speculation = worker.ready.speculation or "off"
            row.num_steps = state.num_steps
            count = state.limits.in_all_layers
            row.num_blocks = count(state.batch.blocks.pool.num_blocks)
            row.num_used_blocks = count(state.batch.blocks.pool.num_used)
            row.num_swap_blocks = count(state.swap_space.pool.num_blocks)
            row.num_used_swap_blocks = count(state.swap_space.pool.num_used)
            for digest in state.adapters.slots:
                row.adapters.extend(name for name in adapters if adapters[name].digest == digest)
            row.num_running = len(state.running)
            stats.num_running += row.num_running

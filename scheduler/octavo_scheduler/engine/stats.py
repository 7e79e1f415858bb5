"""The admin service's view of the queue and the workers."""

from collections.abc import Iterable, Mapping

from octavo_common.protos import admin_pb2 as pb
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.engine.fleet.fleet import Worker
from octavo_scheduler.messages import AdapterInfo


def stats_of(
    core: Scheduler, workers: Iterable[Worker], adapters: Mapping[str, AdapterInfo]
) -> pb.GetStatsResponse:
    stats = pb.GetStatsResponse(
        num_waiting=len(core.queue),
        num_preemptions=core.counts["preemptions"],
        num_swaps=core.counts["swaps"],
        num_migrations=core.counts["migrations"],
    )
    for worker in workers:
        row = stats.workers.add(
            id=worker.id,
            pid=worker.hello.pid,
            host=worker.hello.host,
            backend=worker.ready.backend,
            state=pb.WORKER_STATE_LOADING,
        )
        if planner := core.planners.get(worker.id):
            row.state = pb.WORKER_STATE_DRAINING if planner.is_draining else pb.WORKER_STATE_READY
            row.num_steps = planner.num_steps
            count = planner.limits.in_all_layers
            row.num_blocks = count(planner.block_manager.pool.num_blocks)
            row.num_used_blocks = count(planner.block_manager.pool.num_used)
            row.num_swap_blocks = count(planner.swap_space.pool.num_blocks)
            row.num_used_swap_blocks = count(planner.swap_space.pool.num_used)
            for digest in planner.adapters.slots:
                row.adapters.extend(name for name in adapters if adapters[name].digest == digest)
            row.num_running = len(planner.running)
            stats.num_running += row.num_running
    return stats

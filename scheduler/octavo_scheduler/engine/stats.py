"""The admin service's view of the queue and the workers."""

from collections.abc import Iterable

from octavo_common.protos import admin_pb2 as pb
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.engine.fleet.fleet import Worker


def stats_of(core: Scheduler, workers: Iterable[Worker]) -> pb.GetStatsResponse:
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
            row.num_blocks = planner.block_manager.pool.num_blocks
            row.num_used_blocks = planner.block_manager.pool.num_used
            row.num_swap_blocks = planner.swap_space.pool.num_blocks
            row.num_used_swap_blocks = planner.swap_space.pool.num_used
            row.num_running = len(planner.running)
            stats.num_running += row.num_running
    return stats

import os

import pytest
import torch

from octavo_common.cache_specs import FullAttention, KVLayout
from octavo_common.errors import FatalError
from octavo_common.options import parse_size
from octavo_common.protos.worker_pb2 import Assignment, Model
from octavo_worker.config import WorkerConfig
from octavo_worker.device import resources
from octavo_worker.startup import capacity
from tests.support import backends

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
}
VERSION_1 = {  # in a container, where the group's own folder is mounted as the root
    "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_container_limits_count(files, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert resources.usable_cores(tmp_path) == 64
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert resources.usable_cores(tmp_path) == 2.5
    assert resources.free_memory(tmp_path) == 500


@pytest.mark.parametrize(
    ("workers", "free", "blocks"), [(1, 8000, 40), (2, 8000, 20), (1, 1e9, 64)]
)
def test_the_cache_takes_its_share_of_free_memory_up_to_what_it_can_use(
    workers, free, blocks, monkeypatch
):
    monkeypatch.setattr(resources, "free_memory", lambda: free)
    assignment = Assignment(model=Model(max_len=128), block_size=16, max_num_seqs=8)
    config, device = WorkerConfig(workers_on_host=workers), backends.make("reference").device
    assert (
        capacity.count_blocks(
            config, assignment, device, KVLayout((FullAttention(),), 16, 256), 100, profile=None
        )
        == blocks
    )


def test_a_gpus_cache_is_what_the_profile_leaves_of_its_share():
    assignment = Assignment(model=Model(max_len=4096), block_size=16, max_num_seqs=8)
    arguments = (
        WorkerConfig(gpu_memory_utilization=0.75),
        assignment,
        torch.device("cuda"),
        KVLayout((FullAttention(),), 16, 256),
        100,
    )
    assert capacity.count_blocks(*arguments, profile=lambda: (6000, 10_000)) == 35
    with pytest.raises(FatalError, match="raise --gpu-memory-utilization"):
        capacity.count_blocks(*arguments, profile=lambda: (2000, 10_000))


def test_sizes():
    assert [parse_size(s) for s in ("2GiB", "1.5 MB", "512Mi", "7")] == [2**31, 1_500_000, 2**29, 7]
    with pytest.raises(ValueError, match="2GiB"):
        parse_size("-1G")

"""The cores and memory that this process may use, within its container's limits."""

import contextlib
import ctypes
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from octavo_common.errors import FatalError, first_line

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> float:
    """Returns the cores allowed by CPU affinity and cgroup quotas, which may be a fraction."""
    cores: float = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    cores = min(cores, quota / period)
    return cores


def free_memory(root: Path = ROOT) -> int:
    """Returns the bytes of host memory that are available within cgroup limits and ulimits."""
    free: int = psutil.virtual_memory().available
    used = psutil.Process().memory_info()
    for kind, size in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        if (ulimit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, ulimit - size)
    for group in _control_groups(root, "memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with contextlib.suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # Usage includes the page cache, such as the checkpoint, which can be reclaimed.
                cached = sum(int(stats.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                free = min(free, room + cached)
    return max(free, 0)


def trim_heap() -> None:
    """Gives the heap's free pages back to the system, which glibc does only for those at its end.

    Loading leaves freed buffers between the weights, of a tenth to a fifth of their size.
    """
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def out_of_memory(what: str, fix: str) -> Iterator[None]:
    """Turns a failed allocation into an error that says what did not fit, and how to fix it."""
    try:
        yield
    except (MemoryError, OSError, OverflowError, RuntimeError) as error:
        # torch reports a failed allocation on the host as a generic RuntimeError.
        says_so = re.search("out of memory|(not|n't) allocate|alloc_failed", str(error).lower())
        if not says_so and not isinstance(error, MemoryError | OverflowError):
            raise
        raise FatalError(f"no memory for {what} ({first_line(error)[:200]}): {fix}") from error


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup folders (v1 or v2) and their ancestors. Each may set a limit."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))

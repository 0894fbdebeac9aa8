"""The number of usable CPU cores. Imports no torch."""

import math
import os
from pathlib import Path

# The files that hold a container's CPU quota and period, in cgroup v2 and v1.
_CGROUP_QUOTA_FILES = (
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)


def count_usable_cores() -> int:
    """The size of this process's CPU affinity mask, limited by its cgroup quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for paths in _CGROUP_QUOTA_FILES:
        values = [value for path in map(Path, paths) if path.is_file() for value in path.read_text().split()]
        if len(values) == 2 and values[0].isdecimal():
            quota, period = map(int, values)
            return max(1, min(core_count, math.ceil(quota / period)))
    return core_count

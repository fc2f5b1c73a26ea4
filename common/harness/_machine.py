"""The cores and the memory that this process may use, within the limits of its container or its scheduler's job."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores, *(max(1, quota // period) for quota, period in quotas if quota > 0)])


def usable_memory() -> float:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    limits = _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes")
    return min([installed, *(size for (size,) in limits)])


def _limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files, for this process's cgroup and each above it. Version 2 has the controller ""."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in [own, *own.parents] if controller in controllers.split(",") else ():
            with suppress(OSError, ValueError):  # a group that is not shown here, or "max"
                text = " ".join((_GROUPS / controller / group / name).read_text() for name in names)
                found.append([int(word) for word in text.split()])
    return found


def out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, OSError | RuntimeError) and "allocate memory" in str(error)

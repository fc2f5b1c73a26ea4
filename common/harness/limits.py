"""What fits: the cores and memory that a container or a scheduler allows, and the sizes that a run asks for."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from common.harness.errors import UsageError

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require_memory(size: int, device: torch.device, what: str, cure: str) -> None:
    """Refuse at the start what would otherwise be killed hours later, as its pages fill."""
    limit = torch.cuda.mem_get_info(device.index)[0] if device.type == "cuda" else usable_memory()
    if size > limit:
        raise UsageError(f"{what} needs {size / 1e9:,.1f} GB and {device} has {limit / 1e9:,.1f} GB: {cure}")


def check_batch(args: Any) -> None:
    """Refuse a rollout that the minibatches do not divide or that is longer than the budget, and what cannot fit."""
    size = args.num_envs * args.num_steps
    batch = f"the batch of {size} steps (--num-envs × --num-steps)"
    if size % args.num_minibatches or size < 2 * args.num_minibatches:
        raise UsageError(f"--num-minibatches {args.num_minibatches} must divide {batch} into parts of 2 or more")
    if args.total_timesteps < size:
        raise UsageError(f"--total-timesteps {args.total_timesteps} is less than {batch}: raise it")
    require_memory(64 * size, torch.device("cpu"), batch, cure="lower either")  # the least that a step takes
    weights = getattr(args, "hidden_size", 0) ** 2 * (getattr(args, "num_layers", 2) - 1)
    require_memory(8 * weights, torch.device("cpu"), "a pair of such networks", "lower --hidden-size or --num-layers")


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
    return isinstance(error, OSError | RuntimeError) and any(
        cause in str(error) for cause in ("allocate memory", "out of memory")
    )

"""The machine: the device that the maths runs on, and the cores and memory that a container or a scheduler allows."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.harness.errors import UsageError, first_line, say
from common.harness.flags import RunArgs

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def pick_device(args: RunArgs) -> torch.device:
    if args.device is not None:
        if reason := _why_unusable(args.device):
            raise UsageError(f"--device {args.device} cannot be used ({reason}): try --device cpu")
        return torch.device(args.device)
    if not args.cuda:
        return torch.device("cpu")
    reason = _why_unusable("cuda") if torch.cuda.is_available() else "there is no CUDA device"
    if reason:
        build = f"is for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        needs = ", which needs driver 580 and a Turing card" if str(torch.version.cuda).startswith("13") else ""
        cure = "if you have a card, take the build for it from pytorch.org/get-started"
        say(f"No GPU can be used ({reason}): running on the CPU. This torch {build}{needs}: {cure}.")
    return torch.device("cpu" if reason else "cuda")


def _why_unusable(device: str) -> str | None:
    """Run one kernel: a card that is too old for this build of torch is "available", and fails only here."""
    try:
        torch.ones(1, device=device).add(1).cpu()
    except Exception as error:  # each back end fails in its own way
        return first_line(error).split(". ")[0]
    return None


def can_fuse(device: torch.device) -> bool:
    """Whether Adam's single-kernel step exists on this device."""
    return device.type in ("cpu", "cuda", "mps")


def to_host(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Tensors of one type as arrays, by a single copy: each copy waits for the device. Arrays stay as they are."""
    arrays = dict(values)
    tensors = {name: value for name, value in arrays.items() if isinstance(value, torch.Tensor)}
    if tensors:
        rest = torch.cat([tensor.flatten() for tensor in tensors.values()]).detach().cpu().numpy()
        for name, tensor in tensors.items():
            arrays[name], rest = rest[: tensor.numel()].reshape(tensor.shape), rest[tensor.numel() :]
    return arrays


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
    return isinstance(error, OSError | RuntimeError) and "allocate memory" in str(error)

"""The device that the maths runs on: choosing it, its memory, and copies from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from common.harness._compile import compiled  # noqa: F401 (released here, like the next three)
from common.harness._machine import usable_memory
from common.harness._random import get_random_state, seed_everything, set_random_state  # noqa: F401
from common.harness.errors import UsageError, say
from common.harness.flags import RunArgs


def pick_device(args: RunArgs) -> torch.device:
    if args.device is not None:
        if reason := _why_unusable(args.device):
            raise UsageError(f"--device {args.device} cannot be used ({reason}): try --device cpu")
        return torch.device(args.device)
    if not args.cuda:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        say("No CUDA device was found: running on the CPU.")
        return torch.device("cpu")
    if reason := _why_unusable("cuda"):
        say(f"The GPU cannot be used ({reason}): running on the CPU.")
        return torch.device("cpu")
    return torch.device("cuda")


def _why_unusable(device: str) -> str | None:
    """Run one kernel: a card that is too old for this build of torch is "available", and fails only here."""
    try:
        torch.ones(1, device=device).add(1).cpu()
    except Exception as error:  # each back end fails in its own way
        return str(error).splitlines()[0].split(". ")[0]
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

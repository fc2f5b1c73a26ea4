"""The device that the maths runs on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from common.harness.errors import UsageError, first_line, say
from common.harness.flags import RunArgs


def pick_device(args: RunArgs) -> torch.device:
    if args.device is not None:
        if reason := _why_unusable(args.device):
            raise UsageError(f"--device {args.device} cannot be used ({reason}): try --device cpu")
        return torch.device(args.device)
    if not args.cuda:
        return torch.device("cpu")
    reason = _why_unusable("cuda") if torch.cuda.is_available() else "there is no CUDA device"
    if reason and any(word in reason for word in ("out of memory", "busy")):
        say(f"The GPU is full or busy ({reason}): running on the CPU. Free it, or choose another with --device.")
    elif reason:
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
    arrays = {
        name: value.numpy(force=True) if getattr(value, "is_cpu", False) else value for name, value in values.items()
    }
    tensors = {name: value for name, value in arrays.items() if isinstance(value, torch.Tensor)}
    if tensors:
        rest = torch.cat([tensor.flatten() for tensor in tensors.values()]).detach().cpu().numpy()
        for name, tensor in tensors.items():
            arrays[name], rest = rest[: tensor.numel()].reshape(tensor.shape), rest[tensor.numel() :]
    return arrays

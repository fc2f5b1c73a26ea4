"""Where and how the maths runs: the device, its memory, its random numbers and the compiler."""

import os
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from common.errors import UsageError, say
from common.flags import RunArgs

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


def pick_device(args: RunArgs) -> torch.device:
    if args.device is None:
        if args.cuda and not torch.cuda.is_available():
            say("No CUDA device was found: running on the CPU.")
        return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=args.device).cpu()
    except Exception as error:  # each back end fails in its own way
        reason = str(error).splitlines()[0].split(". ")[0]
        raise UsageError(f"--device {args.device} cannot be used ({reason}): try --device cpu") from None
    return torch.device(args.device)


def can_fuse(device: torch.device) -> bool:
    """Whether Adam's single-kernel step exists on this device."""
    return device.type in ("cpu", "cuda")


def require_memory(size: int, device: torch.device, what: str, cure: str) -> None:
    """Refuse at the start what would otherwise be killed hours later, as its pages fill."""
    limits = [torch.cuda.mem_get_info(device.index)[0]] if device.type == "cuda" else []
    if not limits and hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))  # a container's share
    if limits and size > min(limits):
        raise UsageError(f"{what} needs {size / 1e9:,.1f} GB and {device} has {min(limits) / 1e9:,.1f} GB: {cure}")


def compiled(function: Callable[_Params, _Result], enabled: bool, dynamic: bool = False) -> Callable[_Params, _Result]:
    """`torch.compile(function)`, or `function` itself if that fails. It must not change its arguments."""
    if not enabled:
        return function
    chosen: Callable[_Params, _Result] | None = None

    def call(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        nonlocal chosen
        if chosen is not None:
            return chosen(*args, **kwargs)
        say(f"Compiling {function.__name__}, up to a minute the first time. To edit and debug, use --no-compile.")
        # On the CPU, calling the kernels from C++ instead of Python both compiles and runs faster.
        options: dict[str, Any] = {"compile_threads": 1, "cpp_wrapper": not torch.cuda.is_available()}
        try:
            chosen = torch.compile(function, dynamic=dynamic, options=options)
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, about its own code
                return chosen(*args, **kwargs)
        except Exception as error:  # a fault in the function itself comes back below, with a plain traceback
            say(f"Cannot compile ({str(error).strip().splitlines()[0]}): running eagerly.")
        chosen = function
        return function(*args, **kwargs)

    return call


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type in ("cuda", "mps"):
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    name, key, position, has_spare, spare = state["numpy"]
    np.random.set_state((name, np.asarray(key), position, has_spare, spare))
    torch.set_rng_state(state["cpu"].clone())
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type].clone(), device)

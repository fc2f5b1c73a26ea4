"""Where and how the maths runs: the device, its memory, its random numbers and the compiler."""

import logging
import os
import random
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from common.harness.errors import UsageError, say
from common.harness.flags import RunArgs

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_seconds_compiling = 0.0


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
    limits = [torch.cuda.mem_get_info(device.index)[0]] if device.type == "cuda" else []
    if not limits and hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))  # a container's share
    if limits and size > min(limits):
        raise UsageError(f"{what} needs {size / 1e9:,.1f} GB and {device} has {min(limits) / 1e9:,.1f} GB: {cure}")


def compiled(function: Callable[_Params, _Result], enabled: bool, dynamic: bool = False) -> Callable[_Params, _Result]:
    """`torch.compile(function)`, or `function` itself if that fails. It may set gradients, and change nothing else."""
    if not enabled:
        return function
    chosen: Callable[_Params, _Result] | None = None

    def call(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        nonlocal chosen
        if chosen is not None:
            return chosen(*args, **kwargs)
        say(f"Compiling {function.__name__}, up to a minute the first time. To edit and debug, use --no-compile.")
        # On the CPU, calling the kernels from C++ instead of Python both compiles and runs faster.
        on_cpu = all(leaf.is_cpu for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        options: dict[str, Any] = {"compile_threads": 1, "cpp_wrapper": on_cpu}
        if on_cpu:  # keep a result that is used twice, or the dual works out its cosines anew in every ascent step
            options["realize_reads_threshold"] = 1
        try:
            with _compiling():
                chosen = torch.compile(function, dynamic=dynamic, options=options)
                return chosen(*args, **kwargs)
        except Exception as error:  # a fault in the function itself comes back below, with a plain traceback
            say(f"Cannot compile ({str(error).strip().splitlines()[0]}): running eagerly.")
        chosen = function
        return function(*args, **kwargs)

    return call


@contextmanager
def _compiling() -> Iterator[None]:
    """Count the time, and hide what torch says about its own code, on which no user can act."""

    def is_news(record: logging.LogRecord) -> bool:
        return "c-shim" not in record.getMessage()

    global _seconds_compiling
    started = time.monotonic()
    logger = logging.getLogger("torch._inductor.ir")
    logger.addFilter(is_news)
    try:
        with (
            torch._dynamo.config.patch(trace_autograd_ops=True),  # so that `loss.backward()` is compiled too
            warnings.catch_warnings(action="ignore", category=FutureWarning),
        ):
            warnings.filterwarnings("ignore", "TensorFloat32")  # it would cost the natural gradient its precision
            yield
    finally:
        logger.removeFilter(is_news)
        _seconds_compiling += time.monotonic() - started


def _working_clock() -> float:
    """Seconds on a clock that stands still while a function compiles."""
    return time.monotonic() - _seconds_compiling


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

"""`torch.compile`, with a fallback, and a clock that leaves it out."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from common.harness.errors import say

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_seconds_compiling = 0.0
# In a run with --compile, the compiled form of each function that it has called
compiled_forms: ContextVar[dict[Any, Any] | None] = ContextVar("compiled_forms", default=None)
# torch's cache does not tell CPUs apart, and its loops for AVX-512 give NaN or crash on a node that has only AVX2.
torch.compiler.config.cache_key_tag += torch.backends.cpu.get_cpu_capability()


def compilable(function: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """Mark a function that a run with --compile compiles. It may set gradients, and change nothing else."""

    @wraps(function)
    def call(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        if torch.compiler.is_compiling() or (forms := compiled_forms.get()) is None:
            return function(*args, **kwargs)
        if function not in forms:
            forms[function] = compiled(function, enabled=True)
        return forms[function](*args, **kwargs)

    return call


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


def working_clock() -> float:
    """Seconds on a clock that stands still while a function compiles."""
    return time.monotonic() - _seconds_compiling

"""Whether a function can be replayed: it must do the same operations on the same memory, and nothing in Python.

This needs no GPU. A trial is one eager call, in which `_Operations` notes what torch does and `_Python` what else does.
"""

import gc
import inspect
import itertools
import pickle
import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
_WRAPPERS = ("common.harness._replay", "common.harness._compile")
_COLLECTIONS = (list, tuple, set, deque)


class Trial:
    def __init__(self, function: Callable[[], Any], arguments: list[Any], device: torch.device) -> None:
        self.python, self._operations = _Python(arguments), _Operations(device)
        self._module = torch.cuda if device.type == "cuda" else torch
        self._torch_state = self._module.get_rng_state()
        generators, eager = _global_generators(), torch.compiler.set_stance("force_eager")
        with eager, _uncollected(), _waits(device) as waits, self._operations, _profiling(self.python.notice):
            self.results = function()
        self.python.watch_memory(self._operations.lasting)
        change = self.python.change()
        loose = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(self.results))
        self._causes = [
            _global_generators() != generators and "it draws on numpy's or Python's generator, and not on torch's",
            self._operations.cause or self.python.cause,
            change and f"it changes or replaces {change} in Python",
            waits and f"{Path(waits[0].filename).name}:{waits[0].lineno} waits for the GPU",
            loose and "it returns a tensor that is not detached",
        ]

    def objection(self, earlier: "Trial | None") -> str | None:
        """Why this call could not be replayed, or not by a recording of the earlier one."""
        if cause := next(filter(None, self._causes), None):
            return str(cause)
        for now, then in itertools.zip_longest(self._operations.steps, (earlier or self)._operations.steps):
            if now != then:
                return f"a number, a tensor or a branch changes from call to call, at {(now or then)[0]}"
        return None

    @torch.no_grad()
    def undo(self) -> None:
        """Put back the tensors that the call changed, and torch's generator."""
        while self._operations.overwritten:
            tensor, before = self._operations.overwritten.popitem()[1]
            tensor.copy_(before)
        self._module.set_rng_state(self._torch_state)
        self._operations.alive.clear()


class _Operations(TorchDispatchMode):
    """Each operation's place in the source, its plain arguments, and where each of its tensors comes from."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.cause = device, ""
        self.steps: list[tuple[str, Any, list[Any]]] = []
        self.made: dict[int, str] = {}  # by its address, the step that made some memory
        self.lasting: dict[int, Tensor] = {}  # tensors in other memory, which was there before the call
        self.overwritten: dict[int, tuple[Tensor, Tensor]] = {}  # those that it changed, with their old values
        self.alive: list[Any] = []  # so that no address is used twice

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _profiling(None):
            if op.namespace == "profiler":
                return op(*args, **kwargs or {})
            given = tree_leaves((args, kwargs))
            self.steps.append((_place(inspect.currentframe()), op, [self._name(value) for value in given]))
            named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False), **kwargs or {})
            written = [named.get(argument.name) for argument in op._schema.arguments if argument.is_write]
            for tensor in tree_leaves(written):
                if id(tensor) in self.lasting and id(tensor) not in self.overwritten:
                    self.overwritten[id(tensor)] = tensor, tensor.detach().clone()

            results = op(*args, **kwargs or {})
            inputs, outputs = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in (given, results))
            for number, output in enumerate(outputs):
                if _address(output) not in map(_address, inputs):
                    self.made[_address(output)] = f"{len(self.steps)}.{number}"
            self.alive += outputs
            if _needs_the_host(op, inputs) or any(x.device.type != self.device.type for x in inputs + outputs):
                self.cause = self.cause or f"{self.steps[-1][0]} moves a value between Python and a tensor"
            return results

    def _name(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value)
        if not value.numel():
            return value.shape
        if _address(value) not in self.made:
            self.lasting[id(value)] = value
        return self.made.get(_address(value), _address(value)), value.storage_offset(), value.shape


def _address(tensor: Tensor) -> int:
    return 0 if tensor._is_zerotensor() else tensor.untyped_storage().data_ptr()


def _needs_the_host(op: Any, inputs: list[Tensor]) -> bool:
    name = op.overloadpacket.__name__
    if name == "index":  # by a mask, which decides the result's size
        return any(index.dtype == torch.bool for index in inputs[1:])
    by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return name in ("lift_fresh", "_linalg_check_errors") or not by_values.isdisjoint(op.tags)


class _Python:
    """The attributes, globals and collections that the function's own code names, as they were when it began."""

    def __init__(self, arguments: list[Any]) -> None:
        self.cause = ""
        self._watched: dict[Any, tuple[str, Callable[[], Any], Any, Any]] = {}  # a name, its reader, value and mark
        self._followed: dict[Any, Any] = {}
        for argument in arguments:
            self._watch(id(argument), "an argument", partial(lambda value: value, argument), ("param_groups",))

    def notice(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            from_tensor = isinstance(getattr(called, "__self__", None), Tensor)
            if called is print or (from_tensor and called.__name__ in ("cpu", "numpy", "tolist")):
                self.cause = self.cause or f"{_place(frame)} calls {called.__name__}()"
        elif event == "call" and _is_own(frame.f_globals.get("__name__")):
            names = frame.f_code.co_names
            self._watch_names(frame.f_globals, names)
            for value in frame.f_locals.values():
                if not isinstance(value, (dict, FunctionType, *_COLLECTIONS)):  # these may be the caller's own locals
                    self._follow(value, names)

    def watch_memory(self, tensors: dict[int, Tensor]) -> None:
        """A tensor can stay and get other memory, as from `vector_to_parameters`."""
        self._watch("memory", "a tensor's memory", lambda: np.array([x.data_ptr() for x in tensors.values()]), ())

    def change(self) -> str | None:
        return next((name for name, read, _, mark in self._watched.values() if _mark(read()) != mark), None)

    def _watch(self, key: Any, name: str, read: Callable[[], Any], names: Collection[str]) -> None:
        if key not in self._watched:  # the value is held, so that no other takes its id
            self._watched[key] = name, read, read(), _mark(read())
        self._follow(self._watched[key][2], names)

    def _watch_names(self, space: Any, names: Collection[str]) -> None:
        for name in space.keys() & names:
            if inspect.ismodule(space[name]) and not _is_own(space[name].__name__):
                continue
            self._watch((id(space), name), f"`{name}`", partial(space.get, name), names)

    def _follow(self, value: Any, names: Collection[str]) -> None:
        if isinstance(value, Tensor) or (id(value), names) in self._followed:
            return
        self._followed[id(value), names] = value
        if isinstance(value, (dict, *_COLLECTIONS)):
            for item in value.values() if isinstance(value, dict) else value:
                self._follow(item, names)
        elif isinstance(value, torch.nn.Module):  # all of its tensors at once, before any is lent another's place
            for name in [*value._parameters, *value._buffers]:
                self._watch((id(value), name), f"`{name}`", partial(getattr, value, name), ())
            for name, child in value._modules.items():
                self._follow(child, names if name in names or name.isdigit() else ())
            self._watch_names(value._modules, names)
        elif isinstance(value, FunctionType):
            self._follow(getattr(value, "__wrapped__", None), names)
            if not _is_own(value.__globals__.get("__name__")):
                return
            self._watch((id(value), "defaults"), "a default argument", lambda: value.__defaults__, ())
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._watch(id(cell), f"`{name}`", partial(getattr, cell, "cell_contents"), names)
        if hasattr(value, "__dict__"):
            self._watch_names(vars(value), names)


def _mark(value: Any) -> Any:
    """Equal for as long as nothing in `value` changes but the numbers in its tensors."""
    if isinstance(value, Tensor):
        return id(value)
    if isinstance(value, int | float | str | np.generic | itertools.count):
        return repr(value)
    if isinstance(value, (dict, *_COLLECTIONS)):
        return [_mark(item) for item in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, np.ndarray | np.random.Generator | np.random.RandomState | random.Random):
        return pickle.dumps(value)
    return id(value)


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _is_own(module: str | None) -> bool:
    return bool(module and module.partition(".")[0] not in _LIBRARIES and not module.startswith(_WRAPPERS))


def _place(frame: FrameType | None) -> str:
    """The line of the script that has led to this frame."""
    while frame and not _is_own(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "the backward pass"


@contextmanager
def _profiling(notice: Any) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(notice)
    try:
        yield
    finally:
        sys.setprofile(before)


@contextmanager
def _uncollected() -> Iterator[None]:
    """The garbage collector calls other people's code, which would be taken for the function's."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _waits(device: torch.device) -> Iterator[list[warnings.WarningMessage]]:
    """Afterwards, the list has each place where a kernel's own code waited for the GPU, which no recording may."""
    waits: list[warnings.WarningMessage] = []
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else str
    with warnings.catch_warnings(record=True, action="always") as caught:
        set_mode("warn")
        try:
            yield waits
        finally:
            set_mode("default")
    waits += [warning for warning in caught or () if "called a synchronizing" in str(warning.message)]

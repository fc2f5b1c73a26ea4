"""--cuda-graphs: record a function's kernels once, and then replay them with one launch.

A replay runs no Python, so a function is recorded only once `_replayable` has found that none of it is needed.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from common.harness._replayable import Trial
from common.harness.errors import say

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_CHECKS = (3, 30, 300, 3000)  # the calls that are checked, and then every multiple of the last
_MOST_GRAPHS = 8  # of one function
_replays: ContextVar["Replays | None"] = ContextVar("replays", default=None)


def replayed(function: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """Mark a function that a run with --cuda-graphs replays.

    Tensors among its arguments, also in tuples, may be new in each call. Any other value gets a graph of its own.
    """

    @wraps(function)
    def call(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        if torch.compiler.is_compiling() or (replays := _replays.get()) is None or function in replays.refused:
            return function(*args, **kwargs)
        outer = _replays.set(None)  # a marked function that this one calls is part of its graph
        try:
            return replays.call(function, args, kwargs)
        finally:
            _replays.reset(outer)

    return call


@contextmanager
def replaying(device: torch.device) -> Iterator["Replays"]:
    replays = Replays(device)
    with ExitStack() as stack:
        stack.callback(_replays.reset, _replays.set(replays))
        if device.type == "cuda":  # the default stream cannot record, and eager calls must use the one that does
            torch.cuda.synchronize(device)
            stack.callback(torch.cuda.synchronize, device)
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        else:
            say(f"--cuda-graphs needs CUDA: on {device} it only checks that the script could be replayed.")
        yield replays


def record(function: Callable[[], _Result], device: torch.device) -> Callable[[], _Result]:
    """What repeats `function`, which has not run by this. Every repeat overwrites the results of the last."""
    if device.type != "cuda":
        return function
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    generator = torch.cuda.default_generators[stream.device_index]
    spare = generator.clone_state()
    try:
        with torch.cuda.graph(graph, stream=stream):
            results = function()
    except Exception:
        generator.graphsafe_set_state(spare)  # or it would still take itself for being recorded
        raise

    def replay() -> _Result:
        graph.replay()
        return results

    return replay


class Replays:
    """One run's graphs, by function and arguments."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs: dict[Any, dict[Any, _Graph]] = {}
        self.refused: set[Any] = set()

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = tree_flatten((args, tuple(kwargs.values())), lambda value: not isinstance(value, tuple))
        graphs = self.graphs.setdefault(function, {})
        key = (*kwargs, *map(_kind, leaves))
        if key not in graphs:
            if len(graphs) == _MOST_GRAPHS:
                self.refuse(function, "an argument keeps changing, and is not a tensor or a tuple of them")
                return function(*args, **kwargs)
            graphs[key] = _Graph(self, function, structure, list(kwargs))
        return graphs[key](leaves)

    def refuse(self, function: Any, cause: str) -> None:
        self.refused.add(function)
        say(f"Cannot replay {function.__name__}, because {cause}: running it eagerly.")


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, int | float | str) else id(leaf)


class _Graph:
    """Two eager calls make the optimizers' state and compile. The third is checked and recorded."""

    def __init__(self, replays: Replays, function: Any, structure: Any, keywords: list[str]) -> None:
        self._replays, self._function, self._structure, self._keywords = replays, function, structure, keywords
        self._calls = 0
        self._inputs: list[Any] = []  # the arguments as the graph reads them
        self._copied: list[int] = []  # which of them are slots that each call's tensors are copied to
        self._written: list[int] = []  # and which of those the function changes
        self._rates: dict[Any, list[Tensor]] = {}  # for each optimizer, its learning rates on the device
        self._trial: Trial | None = None
        self._replay: Callable[[], Any] = self._run

    def __call__(self, leaves: list[Any]) -> Any:
        self._calls += 1
        if self._calls == 1:
            self._inputs = list(leaves)
        new = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf is not self._inputs[n]]
        if self._calls == 2:  # a tensor that is given twice is one that lasts, and is used where it is
            self._copied = new
            self._inputs = [leaf.detach().clone() if n in new else leaf for n, leaf in enumerate(leaves)]
        if any(n not in self._copied or leaves[n].requires_grad for n in new):
            self._replays.refuse(self._function, "an argument was replaced by another tensor")
            self._inputs = leaves
            return self._run()

        for n in self._copied:
            self._inputs[n].copy_(leaves[n])
        with ExitStack() as stack:
            for optimizer in self._rates:
                self._prepare(stack, optimizer)
            results = self._warm_up(stack) if self._calls < _CHECKS[0] else self._check_and_replay()
        for n in self._written:
            leaves[n].copy_(self._inputs[n])
        return tree_map_only(Tensor, torch.clone, results)

    def _run(self) -> Any:
        args, values = tree_unflatten(self._inputs, self._structure)
        return self._function(*args, **dict(zip(self._keywords, values, strict=True)))

    def _warm_up(self, stack: ExitStack) -> Any:
        versions = {n: self._inputs[n]._version for n in self._copied}
        for leaf in tree_leaves(self._inputs):  # an optimizer that this graph never steps may have a schedule too
            if isinstance(leaf, torch.optim.Optimizer):
                self._meet(stack, leaf)
        with register_optimizer_step_pre_hook(partial(self._meet, stack)):
            results = self._run()
        self._written = [n for n in self._copied if self._inputs[n]._version != versions[n]]
        return results

    def _meet(self, stack: ExitStack, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in self._rates:
            device = self._replays.device
            dtype = torch.float64 if device.type == "cpu" else torch.float32  # as each one's kernels read it
            self._rates[optimizer] = [torch.zeros((), dtype=dtype, device=device) for _ in optimizer.param_groups]
            self._prepare(stack, optimizer)
            for state in optimizer.state.values():  # one that was loaded may count its steps on the host
                state.update({"step": state["step"].to(device)} if "step" in state else {})

    def _prepare(self, stack: ExitStack, optimizer: torch.optim.Optimizer) -> None:
        """For this call alone, the optimizer's rate and count are on the device. A checkpoint has its plain ones."""
        for group, rate in zip(optimizer.param_groups, self._rates[optimizer], strict=True):
            settings = {"lr": rate.fill_(group["lr"]), "fused": True, "foreach": False, "capturable": rate.is_cuda}
            names = settings.keys() & group.keys()
            stack.callback(group.update, {name: group[name] for name in names})
            group.update({name: settings[name] for name in names})

    def _check_and_replay(self) -> Any:
        if self._trial and (change := self._trial.python.change()):
            self._replays.refuse(self._function, f"{change} changes between calls")
            return self._run()
        if self._calls in _CHECKS or self._calls % _CHECKS[-1] == 0:
            for _ in range(1 if self._trial else 2):
                trial = Trial(self._run, [self._function, *self._inputs, *self._rates], self._replays.device)
                if cause := trial.objection(self._trial):
                    self._replays.refuse(self._function, cause)
                    return trial.results
                trial.undo()  # it was not compiled, and so would round unlike the same call of a resumed run
                self._trial = self._trial or trial
        if self._calls == _CHECKS[0]:
            try:
                self._replay = record(self._run, self._replays.device)
            except Exception as error:  # each library fails in its own way
                reason = str(error).strip().partition("\n")[0]
                self._replays.refuse(self._function, f"the recording failed ({reason})")
                self._replays.refused.update(self._replays.graphs)  # their graphs hold the generator's old state
        return self._replay()

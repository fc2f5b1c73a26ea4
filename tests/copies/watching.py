"""Watches a run from outside: its tensor operations, its backward passes and its optimizers' steps."""

import functools
import linecache
import sys
from contextlib import ExitStack
from unittest.mock import patch

import torch
from subject import fail
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from common import harness


def leaves_of(loss):
    """The weights that a loss depends on."""
    todo, seen = [loss.grad_fn], set()
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class Watcher(TorchFunctionMode):
    def __init__(self, path):
        super().__init__()
        self.path = str(path)
        self.first_values = {}  # of each weight that a loss has reached or an optimizer has held
        self.reached, self.stepped, self.read = set(), set(), set()
        self.spent = set()  # the weights whose gradient has made a step, and has not been cleared since
        self.stale, self.broadcasts, self.names = {}, {}, {}

    def watch(self, train):
        def keep(run, sizes, **objects):
            for name, module in objects.items():
                named = module.named_parameters(prefix=name) if isinstance(module, torch.nn.Module) else ()
                self.names = {weight: path for path, weight in named} | self.names
            return real_keep(run, sizes, **objects)

        real_keep = harness.Run.keep
        with ExitStack() as stack:
            stack.enter_context(patch.object(harness.Run, "keep", keep))
            stack.enter_context(register_optimizer_step_pre_hook(self.before_step))
            with self:
                train()
        return self

    def line(self):
        """The script's line that is running."""
        frame = sys._getframe()
        while frame and frame.f_code.co_filename != self.path:
            frame = frame.f_back
        return frame and frame.f_lineno

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "backward" and torch.is_tensor(args[0]):
            self.before_backward(kwargs.get("inputs") or leaves_of(args[0]))
        result = function(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
        if torch.is_tensor(result):
            self.look_for_broadcast(name, tensors, result)
            if len(tensors) > 1 and not name.rstrip("_").endswith(("lerp", "copy")) or name == "exp":
                self.read |= {tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)}
        return result

    def look_for_broadcast(self, name, tensors, result):
        """An axis that the line itself adds with `None`, as for all pairs of points, is meant."""
        shapes = {tuple(tensor.shape) for tensor in tensors}
        for n in {shape[0] for shape in shapes if len(shape) == 1 and shape[0] > 2 and (shape[0], 1) in shapes}:
            meant = "None]" in linecache.getline(self.path, self.line() or 0)
            if self.line() and (name.endswith("loss") or (result.shape == (n, n) and not meant)):
                self.broadcasts.setdefault(self.line(), n)

    def before_backward(self, weights):
        for weight in [weights] if torch.is_tensor(weights) else weights:
            self.first_values.setdefault(weight, weight.detach().clone())
            self.reached.add(weight)
            if weight.grad is None or not weight.grad.any():
                self.spent.discard(weight)

    def before_step(self, optimizer, _args, _kwargs):
        for weight in (
            weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad
        ):
            self.first_values.setdefault(weight, weight.detach().clone())
            self.stepped.add(weight)
            if weight in self.reached and weight.grad is not None and weight.grad.any():
                if weight in self.spent:
                    self.stale.setdefault(self.line(), weight)
                self.spent.add(weight)

    def still(self):
        """The weights that never moved, but for those that nothing uses, not even a target network's copy of them."""
        still = [weight for weight, first in self.first_values.items() if weight.equal(first)]
        return [weight for weight in still if weight in self.reached or any(map(weight.equal, self.read))]

    def name(self, weights):
        names = [self.names.get(weight, f"a weight of shape {tuple(weight.shape)}") for weight in weights]
        return ", ".join(f"`{name}`" for name in sorted(names)[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


@functools.cache
def watched(subject):
    discrete = subject.discrete
    return Watcher(subject.path).watch(lambda: subject.train(discrete=discrete))


def refuse_broadcasts(subject):
    for line, n in watched(subject).broadcasts.items():
        fail(
            f"A tensor of shape ({n}, 1) meets one of shape ({n},), so torch pairs every row with every other."
            " Squeeze the one or unsqueeze the other, here or where it was made."
            f"\nLook at {subject.line(line)}"
        )

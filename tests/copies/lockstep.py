"""Runs a copy and its original on the same seed, and finds the first function in which they part."""

import functools
import inspect
from collections import Counter

import numpy as np
import torch


def numbers(value, name):
    """{name: array} of all the numbers in an argument or a result."""
    if torch.is_tensor(value):  # inside torch.func's transforms, a tensor has no numbers to read
        return {} if torch._C._are_functorch_transforms_active() else {name: value.numpy(force=True).astype(float)}
    if isinstance(value, np.ndarray | np.number | int | float):
        return {name: np.array(value, float)}
    if isinstance(value, torch.nn.Module):
        weights = dict(value.named_parameters())
        parts = (
            weights
            | dict(value.named_buffers())
            | {f"{key}.grad": weight.grad for key, weight in weights.items() if weight.is_leaf}
        )
    elif isinstance(value, torch.optim.Optimizer):
        parts = {"lr": value.param_groups[0]["lr"]}
    elif isinstance(value, list | tuple):
        parts = value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    else:
        parts = value if isinstance(value, dict) else {}
    return {key: array for part, item in parts.items() for key, array in numbers(item, f"{name}.{part}").items()}


def traced(module):
    """Make each of the script's functions note what goes in and what comes out. Returns the growing list of notes."""
    notes, calls, stack = [], Counter(), ["train"]

    def noting(function, name):
        parameters = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*args, **kwargs):
            def arguments():
                given = dict(zip(parameters, args, strict=False)) | kwargs
                return {key: array for word, value in given.items() for key, array in numbers(value, word).items()}

            calls[stack[-1], name] += 1
            place = stack[-1], name, calls[stack[-1], name]
            notes.append(((*place, "gets"), arguments()))
            stack.append(name)
            result = function(*args, **kwargs)
            stack.pop()
            notes.append(((*place, "gives"), numbers(result, "result") | arguments()))
            return result

        return call

    for owner in [module, *(kind for kind in vars(module).values() if inspect.isclass(kind))]:
        for name, function in list(vars(owner).items()):
            if inspect.isfunction(function) and function.__module__ == module.__name__ and name[0] != "_":
                setattr(owner, name, noting(function, function.__qualname__))
    return notes


def close(found, right):
    if found.shape != right.shape:
        return False
    return np.allclose(
        found, right, rtol=1e-3, atol=1e-4 * np.abs(np.nan_to_num(right)).max(initial=1e-3), equal_nan=True
    )


def in_words(found, right):
    if found.shape != right.shape:
        return f"has the shape {found.shape} and should have {right.shape}"
    place = np.nan_to_num(np.abs(found - right), nan=np.inf).argmax()
    return f"{'has an entry that ' * (found.size > 1)}is {found.flat[place]:.4g} and should be {right.flat[place]:.4g}"


def first_difference(copy_notes, original_notes):
    copy_notes = dict(copy_notes)
    for (caller, name, count, side), right in original_notes:
        if (found := copy_notes.get((caller, name, count, side))) is None:
            continue
        for key in (key for key in right if key in found and not close(found[key], right[key])):
            what = f"`{key}` {in_words(found[key], right[key])}"
            if side == "gets":
                return f"Look at `{caller}`: when it calls `{name}` (call {count}), {what}."
            return f"Look at `{name}`: after call {count} from `{caller}`, on the right inputs, {what}."
    return "Look at `train`, and at how often it calls each function."

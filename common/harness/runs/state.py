"""The objects that a run keeps, into a checkpoint's `state` and out of it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import key_get, keystr, tree_leaves, tree_leaves_with_path

from common.harness.errors import TrainingError, say, say_once
from common.harness.runs.checkpoint import load_weights, portable

_WEIGHTS = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


def state_of(objects: Mapping[str, Any], step: int) -> dict[str, Any]:
    state = {}
    for name, kept in objects.items():
        state[name] = portable(kept if isinstance(kept, torch.Tensor) else kept.state_dict(), name)
        tensors = filter(torch.is_tensor, tree_leaves(state[name])) if isinstance(kept, _WEIGHTS) else ()
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise TrainingError(f"non-finite {name} at step {step}: scale the rewards or lower the learning rate")
    if loose := _loose(objects):
        say_once(f"Also saving {', '.join(loose)}, which no kept state_dict has.")
        state["_loose"] = {path: (portable(value), isinstance(value, np.ndarray)) for path, value in loose.items()}
    return state


def _loose(objects: Mapping[str, Any]) -> dict[str, Any]:
    """What a resume would silently reset: attributes that their owner's state lacks, and weights that nothing holds."""
    loose, held = {}, set()
    for name, kept in objects.items():
        is_module = isinstance(kept, torch.nn.Module)
        for path, owner in kept.named_modules(prefix=name) if is_module else [(name, kept)]:
            own = owner if torch.is_tensor(owner) else owner.state_dict()
            leaves = tree_leaves_with_path(own, is_leaf=lambda part: not isinstance(part, dict))
            entries = {"".join(f".{getattr(key, 'key', '')}" for key in keys): value for keys, value in leaves}
            held |= {_root(value) for value in [*entries.values(), *(owner.parameters() if is_module else ())]}
            names = {key.rpartition(".")[2].strip("_") for key in entries}
            for key, value in getattr(owner, "__dict__", {}).items():
                numeric = torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
                if numeric and key.strip("_") not in names and _root(value) not in map(_root, entries.values()):
                    loose[f"{path}.{key}"] = value
    held |= {_root(value) for value in loose.values()}
    for name, kept in objects.items():
        groups = kept.param_groups if isinstance(kept, torch.optim.Optimizer) else ()
        weights = [weight for group in groups for weight in group["params"]]
        loose |= {f"{name}.params[{n}]": weight for n, weight in enumerate(weights) if _root(weight) not in held}
    return loose


def _root(value: Any) -> int:
    """Equal for a tensor or an array and its views."""
    base = value._base if torch.is_tensor(value) else getattr(value, "base", None)
    return id(value if base is None else base)


def load_loose(objects: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    now = _loose(objects)
    for path, (saved, is_array) in state.get("_loose", {}).items():
        name, *inner, key = path.split(".")
        if torch.is_tensor(now.get(path)) and now[path].shape == saved.shape:
            load_weights(now[path], saved)
        elif name in objects and key.isidentifier():
            with suppress(AttributeError):  # the script no longer has that module
                device = getattr(now.get(path), "device", None)
                value = saved.numpy().copy() if is_array else saved.to(device, copy=True)
                setattr(reduce(getattr, inner, objects[name]), key, value)


def load_state(objects: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    for name, kept in objects.items():
        if state.get(name) is None:
            if isinstance(kept, torch.Tensor) or kept.state_dict():
                say(f"The checkpoint has no `{name}`: it starts afresh.")
        elif isinstance(kept, torch.optim.Optimizer):
            load_weights(kept, _for_this_machine(state[name], kept))
            for weight, moments in kept.state.items():  # a fused step needs them laid out as the weight is
                like = {key: value for key, value in moments.items() if getattr(value, "shape", None) == weight.shape}
                moments |= {
                    key: torch.empty_like(weight).copy_(value) for key, value in like.items() if value.dim() > 1
                }
        elif isinstance(kept, torch.nn.Module) and name != "agent":  # which may have fewer parts than it had
            load_weights(kept, {key: state[name][key] for key in state[name].keys() & kept.state_dict().keys()})
        elif isinstance(kept, _WEIGHTS):
            load_weights(kept, state[name])
        else:
            kept.load_state_dict(state[name])
    load_loose(objects, state)


def _for_this_machine(state: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Which kernels an optimizer runs, and whether its rate is a tensor, went with the device and the compiler."""
    for saved, own in zip(state["param_groups"], optimizer.param_groups, strict=False):
        saved |= {key: own[key] for key in own.keys() & {"fused", "foreach", "capturable"}}
        saved["lr"] = saved["lr"] if torch.is_tensor(own["lr"]) else float(saved["lr"])
    return state


def flush_denormals(objects: Mapping[str, Any]) -> None:
    """A dead unit's momenta decay until they are denormal, which a CPU multiplies many times more slowly."""
    for optimizer in objects.values():
        for state in optimizer.state.values() if isinstance(optimizer, torch.optim.Optimizer) else ():
            for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
                state[name].copy_(state[name].hardshrink(1e-30))


def watch_variables(objects: Mapping[str, Any], frame: FrameType) -> Callable[[], None]:
    """A check that fails once a variable of `frame` has swapped one of these objects for one that is not kept."""
    names = {id(kept): name for name, kept in objects.items()}
    holders = [(path, kept) for path, kept in tree_leaves_with_path(dict(frame.f_locals)) if id(kept) in names]

    def check() -> None:
        for path, kept in holders:
            with suppress(LookupError, AttributeError, TypeError):  # the variable has gone
                if id(now := key_get(frame.f_locals, path)) not in names and type(now) is type(kept):
                    cure = f"call run.keep(envs.sizes, {names[id(kept)]}=…) with the new one, whenever you replace it"
                    variable = str(path[0]).strip("[']") + keystr(path[1:])
                    raise TrainingError(f"`{variable}` was replaced, and is not being saved: {cure}")

    return check

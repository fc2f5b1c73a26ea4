"""The objects that a run keeps, into a checkpoint's `state` and out of it."""

from collections.abc import Mapping
from typing import Any

import torch

from common.harness.errors import TrainingError, say
from common.harness.runs.checkpoint import load_weights, portable

_WEIGHTS = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


def state_of(objects: Mapping[str, Any], step: int) -> dict[str, Any]:
    state = {}
    for name, kept in objects.items():
        state[name] = portable(kept if isinstance(kept, torch.Tensor) else kept.state_dict(), name)
        if isinstance(kept, _WEIGHTS) and not _finite(state[name]):
            raise TrainingError(f"non-finite {name} at step {step}: scale the rewards or lower the learning rate")
    return state


def policy_of(objects: Mapping[str, Any], step: int) -> dict[str, Any]:
    """The part of the state that best.pt holds and a warm start takes."""
    return state_of({name: objects[name] for name in ("agent", "scaler") if name in objects}, step)


def load_state(objects: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    for name, kept in objects.items():
        if state.get(name) is None:
            if isinstance(kept, torch.Tensor) or kept.state_dict():
                say(f"The checkpoint has no `{name}`: it starts afresh.")
        elif isinstance(kept, torch.optim.Optimizer):
            load_weights(kept, _for_this_machine(state[name], kept))
        elif isinstance(kept, _WEIGHTS):
            load_weights(kept, state[name])
        else:
            kept.load_state_dict(state[name])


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


def _finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(map(_finite, state.values()))
    return not isinstance(state, torch.Tensor) or bool(state.isfinite().all())

"""The objects that a run keeps, into a checkpoint's `state` and out of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from common.harness.envs.making import make_env
from common.harness.errors import TrainingError, say
from common.harness.flags import RunArgs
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


def load_policy(agent: torch.nn.Module, scaler: torch.nn.Module | None, state: Mapping[str, Any]) -> None:
    """Another run's policy. It must have all the weights; statistics that it lacks start afresh."""
    weights = dict(agent.named_parameters())
    statistics = {name: value for name, value in agent.state_dict().items() if name not in weights}
    theirs = {name: value for name, value in state["agent"].items() if name in statistics or name in weights}
    load_weights(agent, statistics | theirs)
    if scaler and "scaler" in state:  # its statistics, and not the other run's unfinished episodes
        load_weights(scaler, state["scaler"] | {"_extra_state": scaler.get_extra_state()})


def note_strange_observations(objects: Mapping[str, Any], args: RunArgs) -> None:
    """After a warm start. Statistics of many steps hardly move, so what they clip now they will clip for long."""
    agent = objects.get("agent")
    units = getattr(agent, "obs_units", None)
    stats = getattr(units, "moments", None) or getattr(agent, "obs_stats", None)
    if not (stats and stats.count):
        return
    if "envs" in objects:
        obs = objects["envs"].obs.mean(0)
    else:
        with make_env(args) as env:
            obs, _ = env.reset(seed=args.seed)
    distances = np.abs(obs - stats.mean) / np.sqrt(stats.var + 1e-12 * stats.mean**2 + 1e-30)
    if distances.max() > 10:
        found = f"{distances.max():,.0f} standard deviations from its saved mean"
        cure = "wrap the environment to give the old units, or drop --init-from"
        say(f"Observation {distances.argmax()} starts {found}, and is clipped. If the run does not learn, {cure}.")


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

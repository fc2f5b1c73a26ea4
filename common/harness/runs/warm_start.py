"""--init-from: another run's policy and statistics, as far as they fit this task."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.harness.errors import say
from common.harness.flags import RunArgs
from common.harness.runs.checkpoint import load_weights
from common.harness.runs.evaluation import evaluate
from common.harness.runs.state import load_loose
from common.stats import RewardScaler, RunningUnits


def load_policy(agent: torch.nn.Module, scaler: RewardScaler | None, state: Mapping[str, Any]) -> None:
    """Another run's policy. It must have all the weights; statistics that it lacks start afresh."""
    weights = dict(agent.named_parameters())
    statistics = {name: value for name, value in agent.state_dict().items() if name not in weights}
    theirs = {name: value for name, value in state["agent"].items() if name in statistics or name in weights}
    load_weights(agent, statistics | theirs)
    load_loose({"agent": agent}, state)
    if scaler and "scaler" in state:  # its statistics, and not the other run's unfinished episodes
        load_weights(scaler, state["scaler"] | {"_extra_state": scaler.get_extra_state()})


def refit_statistics(agent: Any, scaler: RewardScaler | None, args: RunArgs) -> None:
    """Statistics of many steps hardly move, and in other units would blind the run for long. Some episodes tell."""
    args = copy.copy(args)
    args.render = args.capture_video = False
    steps: list[tuple[Any, ...]] = []
    returns, _ = evaluate(agent.act, agent.sizes, args, Path(), steps)
    obs, _, rewards, *_, episodes = map(np.array, zip(*steps, strict=True))

    if scaler and 0 < np.bincount(episodes, np.abs(rewards)).max() < scaler.stats.std / 100:
        scaler.stats.forget()
    if (units := getattr(agent, "reward_units", None)) and 0 < np.abs(rewards).max() < units.spread.item() / 100:
        units.forget()

    stats = getattr(agent, "obs_units", None) or getattr(agent, "obs_stats", None)
    if not stats or agent.sizes.image:
        return
    normalised = agent.observe(obs).cpu().numpy()
    flattened = (np.ptp(obs, axis=0) > 0) & (normalised.std(0) < 0.1)
    if flattened.any() or np.median(np.abs(normalised), axis=0).max() >= 5:
        inherited = copy.deepcopy(stats.state_dict())
        stats.forget()
        stats.update(stats.shift(obs) if isinstance(stats, RunningUnits) else obs)
        if np.mean(evaluate(agent.act, agent.sizes, args, Path())[0]) > np.mean(returns):
            say("The policy does better on this task's own statistics of the observations: starting from those.")
        else:
            stats.load_state_dict(inherited)

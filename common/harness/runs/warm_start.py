"""--init-from: another run's policy and statistics, as far as they fit this task."""

import copy
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from common.harness.errors import say
from common.harness.flags import RunArgs
from common.harness.runs.checkpoint import load_weights
from common.harness.runs.evaluation import evaluate
from common.harness.runs.state import load_loose
from common.stats import RewardScaler, RunningUnits, observation_statistics


def load_policy(agent: torch.nn.Module, scaler: RewardScaler | None, state: Mapping[str, Any]) -> None:
    """Another run's policy. It must have all the weights; statistics that it lacks start afresh."""
    weights = dict(agent.named_parameters())
    statistics = {name: value for name, value in agent.state_dict().items() if name not in weights}
    theirs = {name: value for name, value in state["agent"].items() if name in statistics or name in weights}
    load_weights(agent, statistics | theirs)
    load_loose({"agent": agent}, state)
    if scaler and "scaler" in state:  # its statistics, and not the other run's unfinished episodes
        load_weights(scaler, state["scaler"] | {"_extra_state": scaler.get_extra_state()})


def refit_statistics(agent: Any, scaler: RewardScaler | None, args: RunArgs, device: torch.device) -> None:
    """Statistics of many steps hardly move, and in other units would blind the run for long. Some episodes tell."""
    args = copy.copy(args)
    args.render = args.capture_video = False
    played = evaluate(agent.act, agent.sizes, args, device, Path(), True)
    obs, _, rewards, *_, episodes = map(np.array, zip(*(step for each in played for step in each.steps), strict=True))

    if scaler and 0 < np.bincount(episodes, np.abs(rewards)).max() < scaler.stats.std / 100:
        scaler.stats.forget()
    if (units := getattr(agent, "reward_units", None)) and 0 < np.abs(rewards).max() < units.spread.item() / 100:
        units.forget()

    if not (stats := observation_statistics(agent)):
        return
    normalised = copy.deepcopy(stats).cpu().normalize_tensor(torch.as_tensor(obs)).numpy()
    flattened = (np.ptp(obs, axis=0) > 0) & (normalised.std(0) < 0.1)
    if flattened.any() or np.median(np.abs(normalised), axis=0).max() >= 5:
        inherited = copy.deepcopy(stats.state_dict())
        stats.forget()
        stats.update(stats.shift(obs) if isinstance(stats, RunningUnits) else obs)
        refitted = evaluate(agent.act, agent.sizes, args, device)
        if fmean(episode.total for episode in refitted) > fmean(episode.total for episode in played):
            say("The policy does better on this task's own statistics of the observations: starting from those.")
        else:
            stats.load_state_dict(inherited)

"""The ways into a script besides `train`: its command line, a saved agent, and --play."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from common.harness.device import pick_device
from common.harness.envs.making import make_env, one_copy
from common.harness.envs.rendering import played_env
from common.harness.envs.spaces import Sizes
from common.harness.errors import UsageError, exit_status, in_notebook, say
from common.harness.files import atomic, require_new_file, require_writable
from common.harness.flags import RunArgs, note_idle, parse
from common.harness.runs.checkpoint import checkpoint_path, load_checkpoint, load_weights
from common.harness.runs.evaluation import Played, Policy, episodes_of
from common.harness.runs.journal import cut_notice, score, success_rate
from common.harness.runs.record import note_other_code, script_of
from common.harness.runs.saved_flags import resolve, restore
from common.harness.runs.state import load_loose
from common.harness.seeds import seed_everything, seeded
from common.harness.tools.export import export
from common.logger import one_line

_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated", "episode")
_Args = TypeVar("_Args", bound=RunArgs)
_Agent = TypeVar("_Agent", bound=torch.nn.Module)


def main(
    args_class: type[_Args], train: Callable[[_Args], object], play: Callable[[_Args], object], description: str | None
) -> None:
    """Read the command line, train or play, and turn our errors into a line and an exit status."""
    pasted = in_notebook() and not script_of(args_class())  # into a cell, where the command line is the kernel's
    with exit_status():
        args = parse(args_class, description, [] if pasted else None)
        if args.play:
            play(args)
        else:
            train(args)


def load_agent(
    agent_class: Callable[[Sizes, _Args], _Agent], args_class: type[_Args], algorithm: str, folder: str | Path
) -> _Agent:
    """The agent of a run folder or checkpoint file, on the CPU."""
    checkpoint = load_checkpoint(folder, algorithm)
    with seeded(checkpoint["args"]["seed"]):  # new networks draw their weights, and the caller may be training
        agent = agent_class(Sizes(**checkpoint["sizes"]), restore(args_class, checkpoint["args"]))
    load_weights(agent, checkpoint["state"]["agent"])
    load_loose({"agent": agent}, checkpoint["state"])
    return agent


def play_run(load: Callable[[str, torch.device], Any], args: RunArgs, algorithm: str) -> list[float]:
    """Play the agent that `load` finds in --play. It needs `sizes` and `act(obs, stochastic)`; or export it."""
    args = resolve(args, algorithm)
    note_other_code(str(args.play), args)
    device = torch.device("cpu") if args.export else pick_device(args)
    with seeded(args.seed, device, args.threads), one_copy(args):
        agent = load(str(args.play), device)
        if not args.export:
            if agent.sizes.discrete and "masked" not in args.known.sizes:
                seed_everything(args.known.seed)
                with played_env(args, agent.sizes.image) as env:
                    agent.sizes = replace(agent.sizes, masked=env.sizes.masked)
            return _play_episodes(partial(agent.act, stochastic=args.stochastic), agent.sizes, args, device)
        playing = ("episodes", "stochastic", "save_trajectories", "render", "capture_video", "env_*")
        note_idle(args, "with --export, which plays nothing", *playing)
        if not agent.sizes.layout:  # the run has not saved it, but the environment may be at hand
            with suppress(UsageError), make_env(args) as env:
                agent.sizes = replace(agent.sizes, layout=env.sizes.layout)
        export(agent, Path(args.export))
        return []


def _play_episodes(policy: Policy, sizes: Sizes, args: RunArgs, device: torch.device) -> list[float]:
    """--play: print each episode and a summary, and save what the flags ask for."""
    target = Path(args.save_trajectories or "")
    if args.save_trajectories:
        require_new_file(target, "--save-trajectories", ".npz")
    videos = checkpoint_path(str(args.play)).parent / "videos/play"
    if args.capture_video:
        require_writable(videos.parent, "--capture-video")
    played: list[Played] = []
    for episode in episodes_of(policy, sizes, args, device, videos, keep_steps=bool(args.save_trajectories)):
        more = "".join(f" {one_line(key)}={value:g}" for key, value in episode.info.items()) + " cut=1" * episode.cut
        say(f"episode={len(played)} return={score(episode.total, '.2f')} length={episode.length}{more}", sys.stdout)
        if episode.cut:
            say(cut_notice(episode))
        played.append(episode)
    returns = [episode.total for episode in played]
    if args.save_trajectories:
        steps = [step for episode in played for step in episode.steps]
        arrays: dict[str, Any] = dict(zip(_COLUMNS, map(np.array, zip(*steps, strict=True)), strict=True))
        try:
            with atomic(target) as file:
                np.savez_compressed(file, **arrays)
        except OSError as error:
            raise UsageError(f"cannot write {target} ({error.strerror}): make room, or choose another path") from None
    if (rate := success_rate([episode.info.get("is_success") for episode in played])) is not None:
        say(f"success_rate={rate:.2f}", sys.stdout)
    mean, std = (score(float(summary(returns)), ".2f") for summary in (np.mean, np.std))
    say(f"mean_return={mean} std_return={std} episodes={len(returns)}", sys.stdout)
    return returns

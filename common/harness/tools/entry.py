"""The ways into a script besides `train`: its command line, a saved agent, and --play."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from common.harness.device import pick_device
from common.harness.envs.making import make_env
from common.harness.envs.spaces import Sizes
from common.harness.errors import UsageError, exit_status, in_notebook
from common.harness.flags import RunArgs, note_idle, parse
from common.harness.runs.checkpoint import load_checkpoint, load_weights
from common.harness.runs.record import note_other_code, script_of
from common.harness.runs.saved_flags import resolve, restore
from common.harness.runs.state import load_loose
from common.harness.runs.upgrade import upgrade
from common.harness.seeds import seeded
from common.harness.tools.export import export
from common.harness.tools.play import play_episodes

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
    checkpoint = upgrade(load_checkpoint(folder, algorithm))
    agent = agent_class(Sizes(**checkpoint["sizes"]), restore(args_class, checkpoint["args"]))
    load_weights(agent, checkpoint["state"]["agent"])
    load_loose({"agent": agent}, checkpoint["state"])
    return agent


def play_run(load: Callable[[str, torch.device], Any], args: RunArgs, algorithm: str) -> list[float]:
    """Play the agent that `load` finds in --play. It needs `sizes` and `act(obs, stochastic)`; or export it."""
    args = resolve(args, algorithm)
    note_other_code(str(args.play), args)
    device = torch.device("cpu") if args.export else pick_device(args)
    with seeded(args.seed, device, args.threads):
        agent = load(str(args.play), device)
        if args.export:
            playing = ("episodes", "stochastic", "save_trajectories", "render", "capture_video", "env_*")
            note_idle(args, "with --export, which plays nothing", *playing)
            export(agent, Path(args.export), agent.sizes.layout or _layout(args))
            return []
        if agent.sizes.discrete and "masked" not in args.known.sizes:
            with make_env(args, agent.sizes.image) as env:
                agent.sizes = replace(agent.sizes, masked=env.sizes.masked)
        return play_episodes(partial(agent.act, stochastic=args.stochastic), agent.sizes, args)


def _layout(args: RunArgs) -> tuple[Any, ...]:
    """For a run that has not saved it, from the environment, if that is at hand."""
    with suppress(UsageError), make_env(args) as env:
        return env.sizes.layout
    return ()

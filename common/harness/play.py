"""Playing whole episodes with a policy: evaluation, --play, videos and trajectories."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.harness._files import atomic, require_new_file, require_writable
from common.harness._journal import success_rate
from common.harness._random import get_random_state, seed_everything, set_random_state
from common.harness._render import Rendered, check_rendering, render_mode
from common.harness._team import Team
from common.harness._workers import worthwhile_processes
from common.harness.env import Sizes, derive_seed, make_env, require_finite
from common.harness.errors import UsageError, say
from common.harness.flags import RunArgs

Policy = Callable[[np.ndarray], np.ndarray]  # a batch of raw observations -> a batch of actions
_Info = dict[str, float]
_SIDE_BY_SIDE = 16  # the most episodes that are played at once
_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated", "episode")


def evaluate(
    policy: Policy, sizes: Sizes, args: RunArgs, folder: Path, step: int, infos: list[_Info] | None = None
) -> list[float]:
    """The raw returns of --episodes episodes, from the same starts every time, on environments of their own.

    Each episode's logged info is added to `infos`.
    """
    random_state = get_random_state(cpu := torch.device("cpu"))  # an environment may draw on the global generators
    try:
        episodes = list(_episodes(policy, sizes, args, folder / f"videos/step-{step}", None))
    finally:
        set_random_state(random_state, cpu)
    if infos is not None:
        infos += [info for _, _, info in episodes]
    return [total for total, _, _ in episodes]


def play_episodes(policy: Policy, sizes: Sizes, args: RunArgs) -> list[float]:
    """--play: print each episode and a summary, and save what the flags ask for."""
    source, target = Path(args.play or "."), Path(args.save_trajectories or "")
    if args.export:
        raise UsageError("this script has no --export: export its run with the script that it is a copy of")
    if args.save_trajectories:
        require_new_file(target, "--save-trajectories", ".npz")
    check_rendering(args)
    seed_everything(args.seed)
    torch.set_num_threads(args.threads)
    videos = (source.parent if source.is_file() else source) / "videos/play"
    if args.capture_video:
        require_writable(videos.parent, "--capture-video")
    returns: list[float] = []
    infos: list[_Info] = []
    steps: list[tuple[Any, ...]] = []
    for total, length, info in _episodes(policy, sizes, args, videos, steps if args.save_trajectories else None):
        more = "".join(f" {key}={value:g}" for key, value in info.items())
        say(f"episode={len(returns)} return={total:.2f} length={length}{more}", sys.stdout)
        returns.append(total)
        infos.append(info)
    if args.save_trajectories:
        arrays: dict[str, Any] = dict(zip(_COLUMNS, map(np.array, zip(*steps, strict=True)), strict=True))
        try:
            with atomic(target) as file:
                np.savez_compressed(file, **arrays)
        except OSError as error:
            raise UsageError(f"cannot write {target} ({error.strerror}): make room, or choose another path") from None
    if (rate := success_rate([info.get("is_success") for info in infos])) is not None:
        say(f"success_rate={rate:.2f}", sys.stdout)
    say(f"mean_return={np.mean(returns):.2f} std_return={np.std(returns):.2f} episodes={len(returns)}", sys.stdout)
    return returns


def _episodes(
    policy: Policy, sizes: Sizes, args: RunArgs, videos: Path, steps: list[tuple[Any, ...]] | None
) -> Iterator[tuple[float, int, _Info]]:
    """Each episode's return, length and logged info, in order. Its transitions are added to `steps`."""
    with make_env(args, sizes.image) as model:
        check_sizes(sizes, model.sizes, args)
    width = min(args.episodes, _SIDE_BY_SIDE) if model._is_stock_simulator else 1
    together = 1 if render_mode(args) else width
    may_fork = getattr(args, "vector", None) in ("auto", "workers") and args.threads == 1  # threads survive no fork
    processes = worthwhile_processes(args, model, together) if may_fork else 1
    with ExitStack() as stack:
        shown = stack.enter_context(closing(Rendered(args, sizes.image, videos))) if render_mode(args) else None
        make = (lambda: shown.env) if shown else partial(make_env, args, sizes.image)
        team = stack.enter_context(closing(Team(make, model, together, processes)))
        for first in range(0, args.episodes, together):
            wave = range(first, args.episodes)[:together]
            totals, lengths = np.zeros(together), np.zeros(together, int)
            recorded: list[list[tuple[Any, ...]]] = [[] for _ in wave]
            for playing, obs, actions, next_obs, rewards, *ends in _play_wave(policy, team, wave, width, args, shown):
                totals += np.where(playing, rewards, 0)
                lengths += playing
                if steps is not None:
                    columns = obs, model.native_action(actions), rewards, next_obs, *ends, wave
                    for row in np.flatnonzero(playing):
                        recorded[row].append(tuple(column[row] for column in columns))
            for number, transitions in enumerate(recorded):
                if steps is not None:
                    steps += transitions
                yield totals[number].item(), lengths[number].item(), team.logged_info(number)


def _play_wave(
    policy: Policy, team: Team, wave: range, width: int, args: RunArgs, shown: Rendered | None
) -> Iterator[tuple[np.ndarray, ...]]:
    """Each step of some episodes: which are still playing, their observations and actions, and what those led to.

    The policy always gets `width` rows, and an episode always has the same one. So its actions round alike whether it
    is played beside others, or alone for a video.
    """
    where = f"in played episode {wave[0]}" + f" to {wave[-1]}" * (len(wave) > 1)
    starts = team.begin([derive_seed(args.seed, episode) for episode in wave])
    obs = np.resize(starts, team.board["obs"].shape)
    playing = np.arange(len(obs)) < len(wave)
    if shown:
        shown.begin(wave[0])
    while playing.any():
        actions = policy(np.resize(obs, (width, *obs.shape[1:])))[wave[0] % width :][: len(obs)]
        require_finite(where, observation=obs[playing], action=actions[playing])
        if shown:
            shown.add_frame()
        next_obs, rewards, terminated, truncated = team.step(actions, playing)
        require_finite(where, reward=rewards)
        yield playing, obs, actions, next_obs, rewards, terminated, truncated
        obs, playing = next_obs, playing & ~(terminated | truncated)


def check_sizes(saved: Sizes, found: Sizes, args: RunArgs) -> None:
    if saved != found:
        raise UsageError(
            f"the run was trained on {saved._in_words()}, but {args.env_id} has {found._in_words()}: "
            "use an environment of the same sizes"
        )

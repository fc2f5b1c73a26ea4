"""Playing whole episodes with a policy: for an evaluation, and for --play."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.harness.envs.contract import require_finite
from common.harness.envs.copies import Copies
from common.harness.envs.making import make_env
from common.harness.envs.rendering import Rendered, render_mode
from common.harness.envs.spaces import Sizes
from common.harness.envs.workers import worthwhile_processes
from common.harness.errors import UsageError
from common.harness.flags import RunArgs
from common.harness.seeds import derive_seed, seed_everything, seeded

Policy = Callable[..., np.ndarray]  # a batch of raw observations, and `mask=` if there are masks -> a batch of actions
_Info = dict[str, float]
_SIDE_BY_SIDE = 16  # the most episodes that are played at once


def evaluate(
    policy: Policy, sizes: Sizes, args: RunArgs, videos: Path, steps: list[tuple[Any, ...]] | None = None
) -> tuple[list[float], list[_Info]]:
    """The raw returns and logged infos of --episodes episodes, from the same starts every time, on their own copies."""
    with seeded(args.seed, torch.device("cpu"), args.threads):  # an environment may draw on the global generators
        episodes = list(episodes_of(policy, sizes, args, videos, steps))
    return [total for total, _, _ in episodes], [info for _, _, info in episodes]


def episodes_of(
    policy: Policy, sizes: Sizes, args: RunArgs, videos: Path, steps: list[tuple[Any, ...]] | None
) -> Iterator[tuple[float, int, _Info]]:
    """Each episode's return, length and logged info, in order. Its transitions are added to `steps`."""
    seed_everything(args.seed)
    with make_env(args, sizes.image) as model:
        check_sizes(sizes, model.sizes, args)
    width = min(args.episodes, _SIDE_BY_SIDE) if model.is_stock_simulator else 1
    together = 1 if render_mode(args) else width
    may_fork = getattr(args, "vector", None) in ("auto", "workers") and args.threads == 1  # threads survive no fork
    processes = worthwhile_processes(args, model, together) if may_fork else 1
    with ExitStack() as stack:
        shown = stack.enter_context(closing(Rendered(args, sizes.image, videos))) if render_mode(args) else None
        make = (lambda: shown.env) if shown else partial(make_env, args, sizes.image)
        copies = stack.enter_context(closing(Copies(make, model, together, processes)))
        for first in range(0, args.episodes, together):
            wave = range(first, args.episodes)[:together]
            totals, lengths = np.zeros(together), np.zeros(together, int)
            for playing, obs, actions, next_obs, rewards, *ends in _play_wave(policy, copies, wave, width, args, shown):
                totals += np.where(playing, rewards, 0)
                lengths += playing
                if steps is not None:
                    columns = obs, model.native_action(actions), rewards, next_obs, *ends, wave
                    steps += [tuple(column[row] for column in columns) for row in np.flatnonzero(playing)]
            if steps is not None:
                steps.sort(key=lambda step: step[-1])  # episode after episode
            for number in range(len(wave)):
                yield totals[number].item(), lengths[number].item(), copies.logged_info(number)


def _play_wave(
    policy: Policy, copies: Copies, wave: range, width: int, args: RunArgs, shown: Rendered | None
) -> Iterator[tuple[np.ndarray, ...]]:
    """Each step of some episodes: which are still playing, their observations and actions, and what those led to.

    The policy always gets `width` rows, and an episode always has the same one. So its actions round alike whether it
    is played beside others, or alone for a video.
    """
    where = f"in played episode {wave[0]}" + f" to {wave[-1]}" * (len(wave) > 1)
    seed_everything(derive_seed(args.seed, wave[0]) + 1)  # so that no start depends on the episodes before it
    starts = copies.begin([derive_seed(args.seed, episode) for episode in wave])
    obs = np.resize(starts, copies.board["obs"].shape)
    playing = np.arange(len(obs)) < len(wave)
    masked = copies.board["mask"].size > 0
    if shown:
        shown.begin(wave[0])
    while playing.any():
        masks = {"mask": np.resize(copies.board["mask"], (width, *copies.board["mask"].shape[1:]))} if masked else {}
        actions = policy(np.resize(obs, (width, *obs.shape[1:])), **masks)[wave[0] % width :][: len(obs)]
        require_finite(where, observation=obs[playing], action=actions[playing])
        if shown:
            shown.add_frame()
        next_obs, rewards, terminated, truncated = copies.step(actions, playing)
        require_finite(where, reward=rewards)
        yield playing, obs, actions, next_obs, rewards, terminated, truncated
        obs, playing = next_obs, playing & ~(terminated | truncated)


def check_sizes(saved: Sizes, found: Sizes, args: RunArgs) -> None:
    if saved != found:
        unlike = f"the run was trained on {saved.in_words()}, but {args.env_id} has {found.in_words()}"
        raise UsageError(f"{unlike}: use an environment of the same sizes")

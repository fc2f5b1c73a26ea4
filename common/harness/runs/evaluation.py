"""Playing whole episodes with a policy: for an evaluation, and for --play."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from common.harness.envs.contract import require_finite
from common.harness.envs.copies import Copies
from common.harness.envs.making import make_env
from common.harness.envs.rendering import open_video, played_env
from common.harness.envs.spaces import Sizes
from common.harness.envs.workers import worthwhile_processes
from common.harness.errors import UsageError
from common.harness.flags import RunArgs
from common.harness.seeds import derive_seed, seed_everything, seeded

Policy = Callable[..., np.ndarray]  # a batch of raw observations, and `mask=` if there are masks -> a batch of actions
_SIDE_BY_SIDE = 16  # the most episodes that are played at once


class Played(NamedTuple):
    total: float  # the raw return
    length: int
    info: dict[str, float]  # what is logged of its last
    cut: bool  # whether it was stopped before its end
    steps: list[tuple[Any, ...]]  # if asked for: observation, action, reward, next observation, the two ends, episode


def evaluate(policy: Policy, sizes: Sizes, args: RunArgs, device: torch.device, *more: Any) -> list[Played]:
    """--episodes episodes, from the same starts every time."""
    with seeded(args.seed, device, args.threads):  # an environment may draw on the global generators
        return list(episodes_of(policy, sizes, args, device, *more))


def episodes_of(
    policy: Policy,
    sizes: Sizes,
    args: RunArgs,
    device: torch.device,
    videos: Path = Path(),
    keep_steps: bool = False,
    copies: Copies | None = None,
) -> Iterator[Played]:
    """In order, up to the first that is cut. Unless `copies` are given, they are played on their own."""
    seed_everything(args.known.seed)
    with ExitStack() as stack:
        model = copies.model if copies else stack.enter_context(played_env(args, sizes.image))
        check_sizes(sizes, model.sizes, args)
        width = min(args.episodes, _SIDE_BY_SIDE) if model.is_stock_simulator else 1
        together = 1 if model.render_mode else width
        may_fork = getattr(args, "vector", None) in ("auto", "workers") and args.threads == 1  # threads survive no fork
        processes = worthwhile_processes(args, model, together) if may_fork else 1
        make = partial(make_env, args, sizes.image) if together > 1 else lambda: model
        copies = copies or stack.enter_context(closing(Copies(make, model, together, processes)))
        copies.evaluate_from_now(args.known.step_cap)
        for first in range(0, args.episodes, together):
            seed_everything(derive_seed(args.seed, first) + 1, device)  # so that no start depends on those before it
            path = Path(f"{videos}-episode-{first}.mp4")
            with open_video(path, model) if args.capture_video else nullcontext() as video:
                wave = _play_wave(
                    policy, copies, range(first, args.episodes)[:together], width, args, video, keep_steps
                )
            for episode in wave:
                yield episode
                if episode.cut and not args.known.plays_on:
                    return


def _padded(rows: np.ndarray, count: int) -> np.ndarray:
    """`rows`, repeated until there are `count`."""
    return rows if len(rows) == count else np.resize(rows, (count, *rows.shape[1:]))


def _play_wave(
    policy: Policy, copies: Copies, wave: range, width: int, args: RunArgs, video: Any, keep_steps: bool
) -> list[Played]:
    """The episodes with these numbers, side by side.

    The policy always gets `width` rows, and an episode always has the same one. So its actions round alike whether it
    is played beside others, or alone for a video.
    """
    where = f"in played episode {wave[0]}" + f" to {wave[-1]}" * (len(wave) > 1)
    board, first_row = copies.board, wave[0] % width
    obs = _padded(copies.begin([derive_seed(args.seed, episode) for episode in wave]), len(board["obs"]))
    playing = np.arange(len(obs)) < len(wave)
    totals, lengths = np.zeros(len(obs)), np.zeros(len(obs), int)
    steps: list[list[tuple[Any, ...]]] = [[] for _ in wave]
    while playing.any():
        masks = {"mask": _padded(board["mask"], width)} if board["mask"].size else {}
        actions = policy(_padded(obs, width), **masks)[first_row : first_row + len(obs)]
        require_finite(where, observation=obs[playing], action=actions[playing])
        if video is not None:
            video.append_data(copies.model.render())
        next_obs, rewards, terminated, truncated = copies.step(actions, playing)
        require_finite(where, reward=rewards)
        totals += rewards * playing
        lengths += playing
        for row in np.flatnonzero(playing) if keep_steps else ():
            columns = obs, copies.model.native_action(board["action"]), rewards, next_obs, terminated, truncated, wave
            steps[row].append(tuple(column[row] for column in columns))
        obs, playing = next_obs, playing & ~(terminated | truncated)
    infos = map(copies.logged_info, range(len(wave)))
    return [*map(Played, totals.tolist(), lengths.tolist(), infos, board["cut"].tolist(), steps)]


def check_sizes(saved: Sizes, found: Sizes, args: RunArgs) -> None:
    if saved != found:
        unlike = f"the run was trained on {saved.in_words()}, but {args.env_id} has {found.in_words()}"
        raise UsageError(f"{unlike}: use an environment of the same sizes")

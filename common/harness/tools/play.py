"""--play: a saved policy's episodes, printed, and recorded if the flags ask for it."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from common.harness.envs.rendering import check_rendering
from common.harness.envs.spaces import Sizes
from common.harness.errors import UsageError, say
from common.harness.files import atomic, require_new_file, require_writable
from common.harness.flags import RunArgs
from common.harness.runs.evaluation import Policy, episodes_of
from common.harness.runs.journal import score, success_rate
from common.text import one_line

_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated", "episode")


def play_episodes(policy: Policy, sizes: Sizes, args: RunArgs) -> list[float]:
    """--play: print each episode and a summary, and save what the flags ask for."""
    source, target = Path(args.play or "."), Path(args.save_trajectories or "")
    if args.save_trajectories:
        require_new_file(target, "--save-trajectories", ".npz")
    check_rendering(args)
    videos = (source.parent if source.is_file() else source) / "videos/play"
    if args.capture_video:
        require_writable(videos.parent, "--capture-video")
    returns: list[float] = []
    infos: list[dict[str, float]] = []
    steps: list[tuple[Any, ...]] = []
    for total, length, info in episodes_of(policy, sizes, args, videos, steps if args.save_trajectories else None):
        more = "".join(f" {one_line(key)}={value:g}" for key, value in info.items())
        say(f"episode={len(returns)} return={score(total, '.2f')} length={length}{more}", sys.stdout)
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
    mean, std = (score(float(summary(returns)), ".2f") for summary in (np.mean, np.std))
    say(f"mean_return={mean} std_return={std} episodes={len(returns)}", sys.stdout)
    return returns

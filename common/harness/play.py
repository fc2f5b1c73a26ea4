"""Playing whole episodes with a policy: evaluation, --play, videos and trajectories."""

import ctypes.util
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from common.harness._workers import Crew, shares, worthwhile_processes
from common.harness.checkpoint import _require_new_file, _require_writable, atomic
from common.harness.device import get_random_state, seed_everything, set_random_state
from common.harness.env import PlainEnv, Sizes, derive_seed, make_env, require_finite
from common.harness.errors import UsageError, import_extra, say
from common.harness.flags import RunArgs

Policy = Callable[[np.ndarray], np.ndarray]  # a batch of raw observations -> a batch of actions
_Info = dict[str, float]
_Outcome = tuple[np.ndarray, float, bool, bool, _Info]  # next observation, reward, terminated, truncated, logged info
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


def _success_rate(infos: list[_Info]) -> float | None:
    """An episode that does not report `is_success` has failed, unless none does."""
    if any("is_success" in info for info in infos):
        return float(np.mean([bool(info.get("is_success")) for info in infos]))
    return None


def play_episodes(policy: Policy, sizes: Sizes, args: RunArgs) -> list[float]:
    """--play: print each episode and a summary, and save what the flags ask for."""
    source, target = Path(args.play or "."), Path(args.save_trajectories or "")
    if args.export:
        raise UsageError("this script has no --export: export its run with the script that it is a copy of")
    if args.save_trajectories:
        _require_new_file(target, "--save-trajectories", ".npz")
    check_rendering(args)
    seed_everything(args.seed)
    torch.set_num_threads(args.threads)
    videos = (source.parent if source.is_file() else source) / "videos/play"
    if args.capture_video:
        _require_writable(videos.parent, "--capture-video")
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
    if (rate := _success_rate(infos)) is not None:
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
    together = 1 if _render_mode(args) else width
    may_fork = getattr(args, "vector", None) in ("auto", "workers")
    parts = shares(together, worthwhile_processes(args, model, together) if may_fork else 1)
    with closing(Crew([partial(_Stage, args, sizes.image, videos)] * len(parts))) as crew:
        for first in range(0, args.episodes, together):
            wave = range(first, args.episodes)[:together]
            groups = [wave[part] for part in parts]
            totals, lengths = dict.fromkeys(wave, 0.0), dict.fromkeys(wave, 0)
            infos: dict[int, _Info] = {}
            recorded: dict[int, list[tuple[Any, ...]]] = {episode: [] for episode in wave}
            for episode, obs, action, outcome in _play_wave(policy, crew, groups, width):
                next_obs, reward, terminated, truncated, infos[episode] = outcome
                totals[episode] += reward
                lengths[episode] += 1
                if steps is not None:
                    native = model.native_action(action)
                    recorded[episode].append((obs, native, reward, next_obs, terminated, truncated, episode))
            for episode in wave:
                if steps is not None:
                    steps += recorded[episode]
                yield totals[episode], lengths[episode], infos[episode]


def _play_wave(
    policy: Policy, crew: Crew, groups: list[range], width: int
) -> Iterator[tuple[int, np.ndarray, Any, _Outcome]]:
    """Every (episode, observation, action, outcome) of some episodes, of which each process plays one group.

    The policy always gets `width` rows, and an episode always has the same one. So its actions round alike whether it
    is played beside others, or alone for a video.
    """
    starts = crew.call("begin", [(group,) for group in groups])
    living = {episode: obs for share in starts for episode, obs in share.items()}
    rows = np.stack([next(iter(living.values()))] * width)
    while living:
        where = f"in played episode {' or '.join(map(str, living))}"
        for episode, obs in living.items():
            rows[episode % width] = obs
        actions = policy(rows.copy())
        require_finite(where, observation=rows, action=actions)
        orders = [{episode: actions[episode % width] for episode in group if episode in living} for group in groups]
        for share in crew.call("step", [(order,) for order in orders]):
            for episode, outcome in share.items():
                next_obs, reward, terminated, truncated, _ = outcome
                if not math.isfinite(reward):
                    require_finite(f"in played episode {episode}", reward=reward)
                yield episode, living[episode], actions[episode % width], outcome
                living[episode] = next_obs
                if terminated or truncated:
                    del living[episode]


class _Stage:
    """The environments on which one process plays its episodes, and the video of one."""

    def __init__(self, args: RunArgs, images: bool, videos: Path) -> None:
        self._args, self._images, self._videos = args, images, videos
        self._envs: list[PlainEnv] = []
        self._video: Any = None

    def begin(self, episodes: range) -> dict[int, np.ndarray]:
        while len(self._envs) < len(episodes):
            self._envs.append(env := make_env(self._args, self._images, _render_mode(self._args)))
            if self._args.capture_video and hasattr(env.unwrapped, "mujoco_renderer") and not self._images:
                _set_up_camera(env.unwrapped, self._args)  # not for a policy that may be looking through it
        self._playing = dict(zip(episodes, self._envs, strict=False))
        if self._args.capture_video:  # streamed: Gymnasium's recorder holds a whole episode's frames in memory
            self._videos.parent.mkdir(exist_ok=True)
            fps = self._envs[0].metadata.get("render_fps", 30)
            writer = import_extra("imageio.v2", "video").get_writer
            self._video = writer(f"{self._videos}-episode-{episodes[0]}.mp4", fps=fps, macro_block_size=2)
        return {n: env.reset(seed=derive_seed(self._args.seed, n))[0] for n, env in self._playing.items()}

    def step(self, actions: dict[int, Any]) -> dict[int, _Outcome]:
        if self._video is not None:
            self._video.append_data(self._envs[0].render())
        outcomes = {}
        for episode, action in actions.items():
            env = self._playing[episode]
            obs, reward, terminated, truncated, _ = env.step(action)
            over = terminated or truncated
            outcomes[episode] = obs, reward, terminated, truncated, env.logged_info() if over else {}
            if over and self._video is not None:
                self._video.close()
        return outcomes

    def close(self) -> None:
        if self._video is not None:
            self._video.close()
        for env in self._envs:
            env.close()


def _set_up_camera(env: Any, args: RunArgs) -> None:
    """Gymnasium's default camera stands still, and a robot that runs is soon out of the picture."""
    names = [env.model.camera(number).name for number in range(env.model.ncam)]
    if "track" in names and "camera" not in args.env_kwargs:
        env.mujoco_renderer.camera_id = names.index("track")
    if os.environ.get("MUJOCO_GL") == "osmesa":  # in software, shadows and multisampling take most of the time
        env.model.vis.quality.shadowsize = env.model.vis.quality.offsamples = 0


def check_sizes(saved: Sizes, found: Sizes, args: RunArgs) -> None:
    if saved != found:
        raise UsageError(
            f"the run was trained on {saved._in_words()}, but {args.env_id} has {found._in_words()}: "
            "use an environment of the same sizes"
        )


def check_rendering(args: RunArgs) -> None:
    """Try a frame now, so that a missing piece does not end a run at its first evaluation."""
    if not (mode := _render_mode(args)):
        return
    headless = sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    if args.render and headless:
        raise UsageError("--render needs a display and there is none: use --capture-video")
    if args.capture_video:
        import_extra("imageio_ffmpeg", "video")
    if headless and ctypes.util.find_library("OSMesa"):
        os.environ.setdefault("MUJOCO_GL", "osmesa")
    cure = "without a display, MuJoCo needs MUJOCO_GL=egl, or MUJOCO_GL=osmesa and Debian's libosmesa6"
    with make_env(args) as env:
        if mode not in env.metadata.get("render_modes", ()):
            raise UsageError(f"{args.env_id} has no render mode `{mode}`: drop --render and --capture-video")
        mujoco = hasattr(env.unwrapped, "mujoco_renderer")
    if mujoco and headless and os.environ.get("MUJOCO_GL") not in ("osmesa", "egl"):
        raise UsageError(f"cannot render {args.env_id}: {cure}")
    try:
        with make_env(args, render_mode=mode) as env:
            env.reset(seed=0)
            env.render()
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"cannot render {args.env_id}: {error}") from None
    except Exception as error:
        if not mujoco:
            raise
        raise UsageError(f"cannot render {args.env_id} ({type(error).__name__}): {cure}") from None


def _render_mode(args: RunArgs) -> str | None:
    return "human" if args.render else "rgb_array" if args.capture_video else None

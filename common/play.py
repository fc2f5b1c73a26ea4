"""Playing whole episodes with a policy: evaluation, --play, videos and trajectories."""

import ctypes.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from common.checkpoint import atomic
from common.device import get_random_state, seed_everything, set_random_state
from common.env import Sizes, derive_seed, make_env, require_finite
from common.errors import UsageError, import_extra
from common.flags import RunArgs

Policy = Callable[[np.ndarray], np.ndarray]  # a batch of raw observations -> a batch of actions
_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated", "episode")


def evaluate(policy: Policy, sizes: Sizes, args: RunArgs, folder: Path, step: int) -> list[float]:
    """The raw returns of --episodes episodes, from the same starts every time, on an environment of their own."""
    random_state = get_random_state(cpu := torch.device("cpu"))  # an environment may draw on the global generators
    try:
        return [total for total, _ in _episodes(policy, sizes, args, folder / f"videos/step-{step}", None)]
    finally:
        set_random_state(random_state, cpu)


def play_episodes(policy: Policy, sizes: Sizes, args: RunArgs) -> list[float]:
    """--play: print each episode and a summary, and save what the flags ask for."""
    source, target = Path(args.play or "."), Path(args.save_trajectories or "")
    if args.save_trajectories and (target.suffix != ".npz" or target.exists() or not target.parent.is_dir()):
        raise UsageError(f"--save-trajectories needs a new .npz file in a folder that exists, not {target}")
    check_rendering(args)
    seed_everything(args.seed)
    torch.set_num_threads(args.threads)
    videos = (source.parent if source.is_file() else source) / "videos/play"
    returns: list[float] = []
    steps: list[tuple[Any, ...]] = []
    for total, length in _episodes(policy, sizes, args, videos, steps if args.save_trajectories else None):
        print(f"episode={len(returns)} return={total:.2f} length={length}", flush=True)
        returns.append(total)
    if args.save_trajectories:
        arrays: dict[str, Any] = dict(zip(_COLUMNS, map(np.array, zip(*steps, strict=True)), strict=True))
        with atomic(target) as file:
            np.savez_compressed(file, **arrays)
    print(f"mean_return={np.mean(returns):.2f} std_return={np.std(returns):.2f} episodes={len(returns)}")
    return returns


def _episodes(
    policy: Policy, sizes: Sizes, args: RunArgs, videos: Path, steps: list[tuple[Any, ...]] | None
) -> Iterator[tuple[float, int]]:
    with make_env(args, sizes.image, _render_mode(args)) as env:
        check_sizes(sizes, env.sizes, args)
        if args.capture_video and hasattr(env.unwrapped, "mujoco_renderer") and not sizes.image:
            _set_up_camera(env.unwrapped, args)  # not for a policy that may be looking through it
        for episode in range(args.episodes):
            obs, _ = env.reset(seed=derive_seed(args.seed, episode))
            total, length, done = 0.0, 0, False
            with ExitStack() as stack:
                if args.capture_video:  # streamed: Gymnasium's recorder holds a whole episode's frames in memory
                    videos.parent.mkdir(exist_ok=True)
                    fps = env.metadata.get("render_fps", 30)
                    writer = import_extra("imageio.v2", "video").get_writer
                    video = stack.enter_context(writer(f"{videos}-episode-{episode}.mp4", fps=fps, macro_block_size=2))
                while not done:
                    if args.capture_video:
                        video.append_data(env.render())
                    action = policy(obs[None])[0]
                    require_finite(where := f"in played episode {episode}", observation=obs, action=action)
                    next_obs, reward, terminated, truncated, _ = env.step(action)
                    require_finite(where, reward=reward)
                    if steps is not None:
                        steps.append((obs, env.native_action(action), reward, next_obs, terminated, truncated, episode))
                    obs, total, length, done = next_obs, total + reward, length + 1, terminated or truncated
            yield total, length


def _set_up_camera(env: Any, args: RunArgs) -> None:
    """Gymnasium's default camera stands still, and a robot that runs is soon out of the picture."""
    names = [env.model.camera(number).name for number in range(env.model.ncam)]
    if "track" in names and "camera" not in args.env_kwargs:
        env.mujoco_renderer.camera_id = names.index("track")
    if os.environ.get("MUJOCO_GL") == "osmesa":  # in software, shadows and multisampling take most of the time
        env.model.vis.quality.shadowsize = env.model.vis.quality.offsamples = 0


def check_sizes(saved: Sizes, found: Sizes, args: RunArgs) -> None:
    if saved != found:
        raise UsageError(f"the run was trained on {saved}, but {args.env_id} now has {found}: restore the environment")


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

"""Showing episodes in a window, or recording them as videos."""

import ctypes.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym

from common.harness.envs.making import make_env
from common.harness.envs.plain import PlainEnv
from common.harness.errors import UsageError, import_extra
from common.harness.flags import RunArgs
from common.logger import set_link_aside

with suppress(ImportError):  # torch would import it later, and its LLVM crashes if a renderer's Mesa has loaded one
    import triton  # noqa: F401


@contextmanager
def played_env(args: RunArgs, images: bool = False) -> Iterator[PlainEnv]:
    """An environment that renders if the flags ask for that."""
    mode = "human" if args.render else "rgb_array" if args.capture_video else None
    headless = sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    if args.render and headless:
        raise UsageError("--render needs a display and there is none: use --capture-video")
    if args.capture_video:
        import_extra("imageio_ffmpeg", "video")
        if headless and ctypes.util.find_library("OSMesa"):
            os.environ.setdefault("MUJOCO_GL", "osmesa")
    try:
        with make_env(args, images, mode) as env:
            if mode and mode not in env.metadata.get("render_modes", ()):
                raise UsageError(
                    f'{args.env_id} does not list "{mode}" in metadata["render_modes"]: add it, if it draws'
                )
            if args.capture_video and hasattr(env.unwrapped, "mujoco_renderer"):
                _set_up_camera(env.unwrapped, args, images, headless)
            yield env
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"cannot render {args.env_id}: {error}") from None


def _set_up_camera(env: Any, args: RunArgs, images: bool, headless: bool) -> None:
    """Gymnasium's default camera stands still, and a robot that runs is soon out of the picture."""
    names = [env.model.camera(number).name for number in range(env.model.ncam)]
    if "track" in names and "camera" not in args.env_kwargs and not images:  # a policy may be looking through it
        env.mujoco_renderer.camera_id = names.index("track")
    if os.environ.get("MUJOCO_GL") == "osmesa" and not images:  # in software, these two take most of the time
        env.model.vis.quality.shadowsize = env.model.vis.quality.offsamples = 0
    with suppress(Exception):
        if not headless or os.environ.get("MUJOCO_GL") in ("osmesa", "egl"):
            env.render()
            return
    cure = "without a display, MuJoCo needs MUJOCO_GL=egl, or MUJOCO_GL=osmesa and Debian's libosmesa6"
    raise UsageError(f"cannot render {args.env_id}: {cure}")


def check_rendering(args: RunArgs) -> None:
    """Try a frame now, so that a missing piece does not end a run at its first evaluation."""
    if args.render or args.capture_video:
        with played_env(args) as env:
            env.reset(seed=0)
            env.render()


def open_video(path: Path, env: PlainEnv) -> Any:
    """A writer that streams its frames: Gymnasium's recorder holds a whole episode."""
    set_link_aside(path.parent)
    set_link_aside(path)
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)  # a backup may share the file
    fps = env.metadata.get("render_fps", 30)
    return import_extra("imageio.v2", "video").get_writer(path, fps=fps, macro_block_size=2)

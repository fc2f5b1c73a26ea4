"""Showing episodes in a window, or recording them as videos."""

import ctypes.util
import os
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym

from common.harness.envs.making import make_env
from common.harness.errors import UsageError, import_extra
from common.harness.flags import RunArgs
from common.logger import set_link_aside


class Rendered:
    """An environment that renders, and its videos. They are streamed: Gymnasium's recorder holds a whole episode."""

    def __init__(self, args: RunArgs, images: bool, videos: Path) -> None:
        self.env = make_env(args, images, render_mode(args))
        self._videos = videos if args.capture_video else None
        self._video: Any = None
        if self._videos and hasattr(self.env.unwrapped, "mujoco_renderer") and not images:
            _set_up_camera(self.env.unwrapped, args)  # not for a policy that may be looking through it

    def begin(self, episode: int) -> None:
        self.close()
        if self._videos:
            path = Path(f"{self._videos}-episode-{episode}.mp4")
            set_link_aside(path.parent)
            set_link_aside(path)
            path.parent.mkdir(exist_ok=True)
            fps = self.env.metadata.get("render_fps", 30)
            self._video = import_extra("imageio.v2", "video").get_writer(path, fps=fps, macro_block_size=2)

    def add_frame(self) -> None:
        if self._video is not None:
            self._video.append_data(self.env.render())

    def close(self) -> None:
        if self._video is not None:
            self._video.close()


def _set_up_camera(env: Any, args: RunArgs) -> None:
    """Gymnasium's default camera stands still, and a robot that runs is soon out of the picture."""
    names = [env.model.camera(number).name for number in range(env.model.ncam)]
    if "track" in names and "camera" not in args.env_kwargs:
        env.mujoco_renderer.camera_id = names.index("track")
    if os.environ.get("MUJOCO_GL") == "osmesa":  # in software, shadows and multisampling take most of the time
        env.model.vis.quality.shadowsize = env.model.vis.quality.offsamples = 0


def check_rendering(args: RunArgs) -> None:
    """Try a frame now, so that a missing piece does not end a run at its first evaluation."""
    if not (mode := render_mode(args)):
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


def render_mode(args: RunArgs) -> str | None:
    return "human" if args.render else "rgb_array" if args.capture_video else None

import ctypes.util
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ENVIRON, finish, launch, tiny, train
from toy_envs import Toy

from common.harness.envs.making import make_env
from common.harness.envs.rendering import check_rendering
from common.harness.errors import UsageError
from common.harness.flags import RunArgs
from common.harness.runs.evaluation import evaluate

HEADLESS = {key: value for key, value in ENVIRON.items() if key not in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")}


def test_short_and_long_episodes_count_equally(monkeypatch):
    lengths, args = iter([1, 100]), RunArgs(env_id="toy_envs:Toy-v0", env_kwargs='{"reward": 1}', episodes=2)
    reset = Toy.reset
    monkeypatch.setattr(
        Toy, "reset", lambda env, **kwargs: setattr(env, "length", next(lengths)) or reset(env, **kwargs)
    )
    episodes = evaluate(lambda obs: np.zeros((1, 2)), make_env(args).sizes, args, torch.device("cpu"))
    assert [episode.total for episode in episodes] == [1, 100]


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
def test_a_headless_video_of_mujoco():
    pytest.importorskip("imageio_ffmpeg")
    imageio = pytest.importorskip("imageio.v2")
    train("ppo_kwng", "run", env_id="Hopper-v4", max_episode_steps=6)
    status, _, err = finish(launch("ppo_kwng", dict(play="run", capture_video=True, episodes=1), env=HEADLESS))
    assert status == 0, err
    with imageio.get_reader("run/videos/play-episode-0.mp4") as video:
        frames = list(video.iter_data())
    assert len(frames) == 6 and frames[0].std() > 10 and (frames[0] != frames[-1]).any()


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
@pytest.mark.ci
def test_the_camera_follows_a_robot_that_has_run_away():
    pytest.importorskip("imageio_ffmpeg")
    imageio = pytest.importorskip("imageio.v2")
    Path("far.py").write_text(
        "import gymnasium\n"
        "from gymnasium.envs.mujoco.hopper_v5 import HopperEnv\n"
        "class Far(HopperEnv):\n"
        "    def reset_model(self):\n"
        "        self.init_qpos[0] = 15\n"
        "        return super().reset_model()\n"
        "gymnasium.register('Far-v0', Far, max_episode_steps=2)\n"
    )
    flags = tiny("ppo_kl", env_id="far:Far-v0", total_timesteps=16, episodes=1, capture_video=True, run_dir="run")
    status, _, err = finish(launch("ppo_kl", flags, env=HEADLESS))
    assert status == 0, err
    with imageio.get_reader("run/videos/step-16-episode-0.mp4") as video:
        red, _, blue = video.get_data(0).astype(int).transpose(2, 0, 1)
    assert (red > blue + 30).mean() > 0.005  # the Hopper is tan; the floor and the sky are not


def test_training_records_its_evaluations():
    pytest.importorskip("imageio_ffmpeg"), pytest.importorskip("pygame")
    train("trpo", "run", env_id="CartPole-v1", capture_video=True, episodes=1, total_timesteps=64, max_episode_steps=5)
    assert sorted(path.name for path in Path("run/videos").iterdir()) == [
        "step-32-episode-0.mp4",
        "step-64-episode-0.mp4",
    ]


def test_without_a_way_to_render_the_cure_is_named(monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    for name in ENVIRON.keys() - HEADLESS.keys() | {"MUJOCO_GL"}:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    with pytest.raises(UsageError, match="MUJOCO_GL"):
        check_rendering(RunArgs(capture_video=True))
    with pytest.raises(UsageError, match="needs a display"):
        check_rendering(RunArgs(render=True))

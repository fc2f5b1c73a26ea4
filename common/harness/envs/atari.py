"""Atari games: every spelling of an id gets the same preprocessing."""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from common.harness.errors import import_extra, say_once

_FRAME_SKIP, _STICKY = 4, "repeat_action_probability"


def register_games(env_id: str) -> None:
    """Gymnasium knows the games only once `ale_py` has been imported."""
    if any(mark in env_id for mark in ("ALE/", "ale_py:", "NoFrameskip-v")) and env_id not in gym.registry:
        import_extra("ale_py", "atari")
    elif ":" not in env_id and env_id not in gym.registry:
        with suppress(ImportError):
            import ale_py  # noqa: F401
    if module := sys.modules.get("ale_py"):
        module.ALEInterface.setLoggerMode(module.LoggerMode.Error)


def take_stickiness(env_id: str, kwargs: dict[str, Any]) -> float:
    """Turn a game's own sticky actions off in `kwargs`, before it loads its ROM, and return their chance."""
    spec = gym.registry.get(env_id.removeprefix("ale_py:"))
    settings = spec.kwargs | kwargs if spec and str(spec.entry_point).startswith("ale_py.") else {}
    if _STICKY not in settings or settings.get("obs_type") == "ram":
        return 0.0
    kwargs[_STICKY] = 0.0
    return float(settings[_STICKY])


def shows_raw_frames(env: gym.Env[Any, Any]) -> bool:
    """Whether this is a game that shows its screen, and not its RAM or what somebody's wrapper has made of it."""
    module, game = sys.modules.get("ale_py"), env.unwrapped
    if not (module and isinstance(game, module.AtariEnv)):
        return False
    return env.observation_space == game.observation_space and len(game.observation_space.shape or ()) > 1


def preprocess(env: gym.Env[Any, Any], frame_skip: int | None, stickiness: float) -> gym.Env[Any, Any]:
    """No-ops, skipped frames, 84×84 grey and a stack of four. `frame_skip` is the one in --env-kwargs."""
    import_extra("cv2", "atari")
    if frame_skip == 1:
        say_once(f"frameskip 1 leaves the skipping to the preprocessing, which skips {_FRAME_SKIP}: see --raw-frames.")
    game: Any = env.unwrapped
    game._frameskip = 1  # the wrapper skips instead, since it needs the last two frames
    env = env.env if isinstance(env, gym.wrappers.TimeLimit) else env  # count decisions, not frames
    buttons = game.get_action_meanings()
    game.get_action_meanings = lambda: ["NOOP"]  # which the wrapper may insist on, though Backgammon has none
    env = gym.wrappers.AtariPreprocessing(
        _without_reloading(env, stickiness),
        noop_max=30 if buttons[:1] == ["NOOP"] and not game.continuous else 0,
        frame_skip=frame_skip if frame_skip and frame_skip > 1 else _FRAME_SKIP,
    )
    del game.get_action_meanings
    return gym.wrappers.FrameStackObservation(_Serve(env) if "FIRE" in buttons[1:2] else env, 4)


def _without_reloading(env: gym.Env[Any, Any], stickiness: float) -> gym.Env[Any, Any]:
    """A seeded reset reloads the ROM, slowly, only to seed the sticky actions. So a wrapper does the sticking."""
    game: Any = env.unwrapped
    if game.ale.getFloat(_STICKY):  # in a game that somebody's factory has made
        stickiness = game.ale.getFloat(_STICKY)
        game.ale.setFloat(_STICKY, 0.0)
        game.load_game()
    game.load_game = partial(game.ale.restoreState, game.ale.cloneState(include_rng=True))
    return gym.wrappers.StickyAction(env, stickiness) if stickiness else env


class _Serve(gym.Wrapper[Any, Any, Any, Any]):
    """Press FIRE at the start of each life in the games that wait for it, or a greedy policy may never get a ball."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._fire = 1 if isinstance(env.action_space, gym.spaces.Discrete) else np.array([0, 0, 1], np.float32)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.env.reset(**kwargs)
        obs, *_, info = self.env.step(self._fire)
        self._lives = info["lives"]
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self._lives and not (terminated or truncated):
            obs, more, terminated, truncated, info = self.env.step(self._fire)
            reward = float(reward) + float(more)
        self._lives = info["lives"]
        return obs, reward, terminated, truncated, info

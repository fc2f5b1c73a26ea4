"""Making one environment, in the one form that the scripts see."""

import json
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from common.harness.errors import TrainingError, UsageError, import_extra, say
from common.harness.flags import RunArgs

STEP_CAP = 10_000  # the time limit of an environment that has none, so that every episode ends
_ATARI_CAP = 27_000  # the usual 108,000 frames
_SMALLEST_IMAGE = 36  # the side below which the Nature CNN has no output
_STOCK_SIMULATORS = ("gymnasium.envs.mujoco.", "gymnasium.envs.box2d.", "ale_py.")


@dataclass(frozen=True)
class Sizes:
    """All that a network needs to know of an environment."""

    obs_shape: tuple[int, ...]  # (features,), or (channels, height, width) for uint8 images
    act_dim: int  # action dimensions, or the number of discrete actions
    discrete: bool = False
    low: tuple[float, ...] = ()  # the bounds of each action dimension
    high: tuple[float, ...] = ()

    @property
    def obs_dim(self) -> int:
        return math.prod(self.obs_shape)

    @property
    def image(self) -> bool:
        return len(self.obs_shape) == 3

    @cached_property
    def bounded(self) -> bool:
        """Whether actions can be squashed into the bounds. Bounds like float32's maximum stand for none."""
        return not self.discrete and all(abs(bound) < 1e30 for bound in self.low + self.high)

    def stretch(self, actions: np.ndarray) -> np.ndarray:
        """Actions in [−1, 1] as actions in each dimension's bounds. Discrete and unbounded ones stay as they are."""
        if not self.bounded:
            return actions
        middle, radius = self._middle_and_radius
        return middle + radius * actions

    @cached_property
    def _middle_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.array(self.low), np.array(self.high)
        return (high + low) / 2, (high - low) / 2


class PlainEnv(gym.Wrapper[np.ndarray, Any, Any, Any]):
    """Observations are fresh flat float32 arrays (or channels-first images); actions are flat, or count from 0."""

    def __init__(self, env: gym.Env[Any, Any], env_id: str, images: bool) -> None:
        super().__init__(env)
        seen, self._actions = env.observation_space, env.action_space
        self._seen = seen
        if not seen.is_np_flattenable:
            raise UsageError(f"{env_id} has observations of no fixed size ({seen}): wrap it to give them one")
        self.observation_space = Box(-np.inf, np.inf, (gym.spaces.flatdim(seen),), np.float32)
        self._axes = None
        if images and isinstance(seen, Box) and seen.dtype == np.uint8 and len(seen.shape) in (2, 3):
            shape = (*seen.shape, 1)[:3]
            axes = (2, 0, 1) if shape[2] < shape[0] else (0, 1, 2)  # the channels are the short axis
            if min(shape[axes[1]], shape[axes[2]]) >= _SMALLEST_IMAGE:
                self._axes, self.observation_space = axes, Box(0, 255, tuple(shape[i] for i in axes), np.uint8)

        obs_shape = self.observation_space.shape
        if isinstance(self._actions, Discrete):
            self.action_space = Discrete(self._actions.n)
            self.sizes = Sizes(obs_shape, int(self._actions.n), discrete=True)
        elif isinstance(self._actions, Box) and np.issubdtype(self._actions.low.dtype, np.floating):
            low, high = self._actions.low.ravel(), self._actions.high.ravel()
            self.action_space = Box(-np.inf, np.inf, low.shape, np.float32)
            self.sizes = Sizes(obs_shape, low.size, low=tuple(low.tolist()), high=tuple(high.tolist()))
        else:
            raise UsageError(f"no script handles {env_id}'s actions, {self._actions}: wrap it as Discrete or float Box")

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return self._observation(self.env.reset(**kwargs)[0]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self._step_native(self.native_action(action))

    def _step_native(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return self._observation(obs), np.asarray(reward, float).item(), bool(terminated), bool(truncated), {}

    def native_action(self, action: Any) -> Any:
        """An action, or a batch of them, as the environment takes it: shaped, inside the bounds, offset by `start`."""
        space: Any = self._actions
        if self.sizes.discrete:
            return action + space.start
        shaped = action.reshape(action.shape[:-1] + space.shape)
        return np.minimum(np.maximum(shaped, space.low), space.high).astype(space.dtype)

    @property
    def _is_stock_simulator(self) -> bool:
        """Whether copies are known to be independent and safe to fork, and slow enough to be worth a second core."""
        maker = self.unwrapped.spec and self.unwrapped.spec.entry_point
        return isinstance(maker, str) and maker.startswith(_STOCK_SIMULATORS) and self.render_mode is None

    def _observation(self, obs: Any) -> np.ndarray:
        if self._axes:
            return np.atleast_3d(obs).transpose(self._axes).copy()
        return np.array(obs if isinstance(self._seen, Box) else gym.spaces.flatten(self._seen, obs), np.float32).ravel()


class _Serve(gym.Wrapper[Any, Any, Any, Any]):
    """Press FIRE at the start of each life in the games that wait for it, or a greedy policy may never get a ball."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.env.reset(**kwargs)
        obs, *_, info = self.env.step(1)
        self._lives = info["lives"]
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self._lives and not (terminated or truncated):
            obs, more, terminated, truncated, info = self.env.step(1)
            reward = float(reward) + float(more)
        self._lives = info["lives"]
        return obs, reward, terminated, truncated, info


def make_env(args: RunArgs, images: bool = False, render_mode: str | None = None) -> PlainEnv:
    """With `images`, uint8 pictures keep their shape; otherwise they are flattened like anything else."""
    kwargs = json.loads(args.env_kwargs) | ({"render_mode": render_mode} if render_mode else {})
    if "max_episode_steps" in kwargs:
        raise UsageError("the time limit has a flag of its own: move it from --env-kwargs to --max-episode-steps")
    atari = args.env_id.split(":")[-1].startswith("ALE/")
    if atari:
        ale_py = import_extra("ale_py", "atari")
        import_extra("cv2", "atari")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        kwargs = {"frameskip": 1} | kwargs  # the preprocessing skips the frames
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with warnings.catch_warnings(), _without_mujocos_notice(args.env_id):
            warnings.filterwarnings("ignore", ".*is out of date")
            env = gym.make(args.env_id, max_episode_steps=args.max_episode_steps or None, disable_env_checker=True,
                           **kwargs)  # fmt: skip
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "__init__()" not in str(error):
            raise
        cure = "--env-kwargs" if isinstance(error, TypeError) else "--env-id (MuJoCo tasks are -v4 or -v5)"
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise UsageError(f"cannot make {args.env_id}: {reason}. Check {cure}.") from None
    limit = args.max_episode_steps or (env.spec and env.spec.max_episode_steps)
    if atari:
        env = env.env if isinstance(env, gym.wrappers.TimeLimit) else env  # count decisions, not frames
        fires = env.get_wrapper_attr("get_action_meanings")()[1] == "FIRE"
        env = gym.wrappers.AtariPreprocessing(env)
        env = gym.wrappers.FrameStackObservation(_Serve(env) if fires else env, 4)
    if atari or not limit:
        env = gym.wrappers.TimeLimit(env, limit or (_ATARI_CAP if atari else STEP_CAP))
    return PlainEnv(env, args.env_id, images)


@contextmanager
def _without_mujocos_notice(env_id: str) -> Iterator[None]:
    """MuJoCo prints, and writes to a file in the current folder, that HalfCheetah's model has an outdated setting."""
    if not env_id.startswith("HalfCheetah"):
        yield
        return
    import mujoco  # only now: it reads MUJOCO_GL as it loads

    def pass_on(message: str) -> None:
        if "settotalmass" not in message:
            say(f"MuJoCo: {message}")

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(pass_on)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)


def derive_seed(*numbers: int) -> int:
    """One seed from several numbers, such as (run seed, environment, episode)."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0] >> 1)


def require_finite(where: str, **arrays: np.ndarray | float) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            cause = "the policy has diverged" if name == "action" else "check the environment"
            raise TrainingError(f"non-finite {name} {where}: {cause}")

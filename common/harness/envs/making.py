"""Making one environment, in the one form that the scripts see."""

import importlib
import json
import math
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from common.harness.envs import atari
from common.harness.envs.contract import breach, checked, checked_reset, declared_space, guard_time_limits
from common.harness.envs.notices import FirstSteps, as_pixels
from common.harness.envs.spaces import Sizes, channels_first, image_shape
from common.harness.errors import UsageError, say, say_once
from common.harness.flags import RunArgs

STEP_CAP = 10_000  # the time limit of an environment that has none, so that every episode ends
_MOST_COMBINATIONS = 4096  # of MultiDiscrete or MultiBinary actions: a policy has an output for each
_STOCK_SIMULATORS = ("gymnasium.envs.mujoco.", "gymnasium.envs.box2d.", "ale_py.")


class PlainEnv(gym.Wrapper[np.ndarray, Any, Any, Any]):
    """Observations are fresh flat float32 arrays (or channels-first images); actions are flat, or count from 0."""

    def __init__(self, env: gym.Env[Any, Any], env_id: str, images: bool, args: RunArgs | None = None) -> None:
        super().__init__(env)
        self._id = env_id
        self._logged = args.log_info if args else ()
        self.info_keys = tuple(dict.fromkeys(("is_success", *self._logged)))
        self._info: dict[str, Any] = {}  # of the last step
        self._seen = declared_space(env, env_id, "observation_space")
        self._actions: Any = declared_space(env, env_id, "action_space")

        pixels = images and isinstance(self._seen, Box) and self._seen.dtype == np.uint8
        image = image_shape(self._seen.shape or (), stacks=not (args and args.raw_frames)) if pixels else None
        obs_shape = image or (_flat_size(self._seen, env_id),)
        self.observation_space = Box(0, 255, image, np.uint8) if image else Box(-np.inf, np.inf, obs_shape, np.float32)

        self._first_steps = FirstSteps(env, env_id, flattened=not (image or self.is_stock_simulator))
        self._choices = _choices(self._actions, env_id)
        if self._choices:
            self.sizes = Sizes(obs_shape, math.prod(self._choices), discrete=True)
            self.action_space = Discrete(self.sizes.act_dim)
        elif isinstance(self._actions, Box) and np.issubdtype(self._actions.low.dtype, np.floating):
            low, high = self._actions.low.ravel(), self._actions.high.ravel()
            self.action_space = Box(-np.inf, np.inf, low.shape, np.float32)
            self.sizes = Sizes(obs_shape, low.size, low=tuple(low.tolist()), high=tuple(high.tolist()))
        else:
            raise UsageError(f"no script handles {env_id}'s actions, {self._actions}: wrap it as Discrete or float Box")

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = checked_reset(self.env, self._id, **kwargs)
        return self._observation(obs), info if isinstance(info, dict) else {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.step_native(self.native_action(action))

    def step_native(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = checked(self._id, "step", self.env.step(action))
        if not isinstance(reward, float):
            reward = self._one_number("reward", reward)
        if not isinstance(terminated, bool | np.bool_):
            terminated = self._one_number("`terminated`", 0 if terminated is None else terminated)
        if not isinstance(truncated, bool | np.bool_):
            truncated = self._one_number("`truncated`", 0 if truncated is None else truncated)
        self._info = info if isinstance(info, dict) else {}
        if terminated or truncated:  # the reset may write into the same dictionary
            self._info = dict(self._info)
        plain = self._observation(obs)
        if self._first_steps.left:
            self._first_steps.see(obs, self._info)
        return plain, float(reward), bool(terminated), bool(truncated), self._info

    def native_action(self, action: Any) -> Any:
        """An action, or a batch of them, as the environment takes it: shaped, inside the bounds, offset by `start`."""
        space = self._actions
        if isinstance(space, Discrete):
            return action + space.start
        if self._choices:
            parts = np.stack(np.unravel_index(action, self._choices), axis=-1)
            return (parts.reshape(np.shape(action) + space.shape) + getattr(space, "start", 0)).astype(space.dtype)
        shaped = action.reshape(action.shape[:-1] + space.shape)
        return np.minimum(np.maximum(shaped, space.low), space.high).astype(space.dtype)

    def logged_info(self, info: dict[str, Any] | None = None) -> dict[str, float]:
        """`is_success` and the values that --log-info names, from `info` or else from the last step's."""
        info = self._info if info is None else info
        numbers = {key: _number(info.get(key)) for key in self.info_keys}
        if numbers["is_success"] is not None and math.isnan(numbers["is_success"]):
            numbers["is_success"] = 0.0
        for key in self._logged:
            if numbers[key] is None:
                keys = ", ".join(map(str, info)) or "nothing"
                say_once(f"--log-info: an episode ended with no single number as `{key}`. Its info has {keys}.")
        return {key: number for key, number in numbers.items() if number is not None}

    @property
    def is_stock_simulator(self) -> bool:
        """Whether copies are known to be independent and safe to fork, and slow enough to be worth a second core."""
        maker = self.unwrapped.spec and self.unwrapped.spec.entry_point
        return isinstance(maker, str) and maker.startswith(_STOCK_SIMULATORS) and self.render_mode is None

    def _observation(self, obs: Any) -> np.ndarray:
        seen = self._seen
        try:
            if self.sizes.image:
                plain = as_pixels(channels_first(obs), self._id)
            else:
                plain = np.array(obs if isinstance(seen, Box) else gym.spaces.flatten(seen, obs), np.float32).ravel()
            # A Discrete one below its range would be flattened without complaint, as if counted from the end.
            if plain.shape == self.sizes.obs_shape and not (isinstance(seen, Discrete) and obs < seen.start):
                return plain
        except (ValueError, TypeError, LookupError):
            pass
        raise breach(self._id, f"declared observations in {seen}", obs)

    def _one_number(self, what: str, value: Any) -> float:
        if (number := _number(value)) is None:
            raise breach(self._id, f"must give one number as its {what}", value)
        return number


def _number(value: Any) -> float | None:
    try:
        return None if value is None else np.asarray(value, float).item()
    except (ValueError, TypeError):
        return None


def _flat_size(space: gym.Space[Any], env_id: str) -> int:
    with suppress(NotImplementedError):  # a space of somebody's own need not say
        if space.is_np_flattenable:
            return gym.spaces.flatdim(space)
    raise UsageError(
        f"{env_id} has observations of no fixed size ({' '.join(str(space).split())}): register a factory that wraps "
        "it, as with gymnasium.wrappers.FilterObservation or MiniGrid's ImgObsWrapper (see docs/environments.md)"
    )


def _choices(space: gym.Space[Any], env_id: str) -> tuple[int, ...]:
    """How many values each part of a discrete action has. Other actions have no such parts."""
    if isinstance(space, Discrete):
        return (int(space.n),)
    if not isinstance(space, MultiDiscrete | MultiBinary):
        return ()
    choices = tuple(space.nvec.ravel().tolist()) if isinstance(space, MultiDiscrete) else (2,) * math.prod(space.shape)
    if math.prod(choices) > _MOST_COMBINATIONS:
        limit = f"more than {_MOST_COMBINATIONS:,} combinations"
        raise UsageError(f"{env_id}'s actions, {space}, have {limit}: wrap it as a Discrete of the useful ones")
    return choices


def make_env(args: RunArgs, images: bool = False, render_mode: str | None = None) -> PlainEnv:
    """With `images`, uint8 pictures keep their shape; otherwise they are flattened like anything else."""
    kwargs = json.loads(args.env_kwargs) | ({"render_mode": render_mode} if render_mode else {})
    if "max_episode_steps" in kwargs:
        raise UsageError("the time limit has a flag of its own: move it from --env-kwargs to --max-episode-steps")
    env = _gym_make(args.env_id, args.max_episode_steps or None, kwargs)
    try:
        limit = args.max_episode_steps or (env.spec and env.spec.max_episode_steps)
        if not args.raw_frames and atari.shows_raw_frames(env):
            env = gym.wrappers.TimeLimit(atari.preprocess(env, kwargs.get("frameskip")), limit or atari.TIME_LIMIT)
        elif not limit:
            env = gym.wrappers.TimeLimit(env, STEP_CAP)
        guard_time_limits(env, args.env_id)
        return PlainEnv(env, args.env_id, images, args)
    except UsageError:
        env.close()
        raise


def _gym_make(env_id: str, limit: int | None, kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    atari.register_games(env_id)
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with warnings.catch_warnings(), _without_mujocos_notice(env_id):
            warnings.filterwarnings("ignore", ".*is out of date")
            return gym.make(env_id, max_episode_steps=limit, disable_env_checker=True, **kwargs)
    except Exception as error:
        cause = error.__cause__ or error  # Gymnasium raises some anew
        bad_keyword = any(f"keyword argument '{key}'" in str(cause) for key in kwargs)
        if _from_users_code(cause) and not (bad_keyword or isinstance(error, gym.error.Error)):
            raise
        if isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound) and ":" not in env_id:
            cure = f"--env-id; if a package registers it, write package:{env_id}"
        elif isinstance(error, ImportError) and re.search(r"^[^:]*-v[23]$", env_id):
            cure = "--env-id (MuJoCo tasks are -v4 or -v5)"
        else:
            cure = "--env-id and --env-kwargs" if kwargs or isinstance(error, TypeError) else "--env-id"
        reason = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        raise UsageError(f"cannot make {env_id}: {reason}. Check {cure}.") from None


def _from_users_code(error: BaseException) -> bool:
    libraries = ("<frozen", __file__, *(os.path.dirname(module.__file__ or "") + os.sep for module in (gym, importlib)))
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, SyntaxError) or any(not frame.filename.startswith(libraries) for frame in frames)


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

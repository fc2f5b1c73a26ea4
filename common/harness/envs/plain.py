"""An environment in the one form that the scripts see."""

import dataclasses
import math
from contextlib import suppress
from functools import partial
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from common.harness.envs.contract import breach, checked_result, declared_space, first_reset, layers
from common.harness.envs.measuring import choices_of, in_float64, measure
from common.harness.envs.own_state import packed, unpacked
from common.harness.envs.spaces import as_pixels, channels_first
from common.harness.errors import TrainingError, UsageError, say_once
from common.harness.flags import RunArgs
from common.harness.seeds import derive_seed
from common.harness.signals import pending

LONGEST_EPISODE = 1_000_000  # without a time limit: one that lasts longer is taken for endless
_STOCK_SIMULATORS = ("gymnasium.envs.mujoco.", "gymnasium.envs.box2d.", "ale_py.")


class PlainEnv(gym.Wrapper[np.ndarray, Any, Any, Any]):
    """Observations are fresh flat arrays or channels-first images. Actions are as `Sizes.stretch` gives them."""

    def __init__(self, env: gym.Env[Any, Any], args: RunArgs, images: bool, guard: Any, limit: int) -> None:
        super().__init__(env)
        self._id, self._logged, self._guard = args.env_id, args.log_info, guard
        self.info_keys = tuple(dict.fromkeys(("is_success", *self._logged)))
        self.info: dict[str, Any] = {}  # of the last step
        self._obs: Any = None  # the last observation
        self._length, self._limit = 0, limit
        self.step_cap: int | None = None  # where an episode without a time limit is cut
        self.was_cut = self.closed = self.stays_open = False
        self.stateful = [layer for layer in layers(env) if {"state_dict", "load_state_dict"} <= set(dir(layer))]
        self.state_before_reset: list[Any] = []
        self._note_state()
        self._first_state = self.state_before_reset
        self._seen: Any = declared_space(env, self._id, "observation_space")
        self._actions: Any = declared_space(env, self._id, "action_space")
        self._choices, self._exact = choices_of(self._actions), in_float64(self._seen)
        self.sizes = measure(self._seen, self._actions, images, args)
        maker = env.unwrapped.spec and env.unwrapped.spec.entry_point
        # Such copies are independent, safe to fork and worth a second core. Their numbers fit float32: no Unix times.
        self.is_stock_simulator = isinstance(maker, str) and maker.startswith(_STOCK_SIMULATORS)
        self._dtype = np.float32 if self.is_stock_simulator and self._seen is env.unwrapped.observation_space else float
        shape, parts, count = self.sizes.obs_shape, self.sizes.choices, self.sizes.act_dim
        image, flat = (0, 255, shape, np.uint8), (-np.inf, np.inf, shape, self._dtype)
        self.observation_space = Box(*image if self.sizes.image else flat)  # type: ignore[arg-type]
        starts = list(self.sizes.starts or [0] * max(1, len(parts)))
        self.action_space = MultiDiscrete(list(parts), start=starts) if parts[1:] else Discrete(count, start=starts[0])
        if not parts:
            self.action_space = Box(-np.inf, np.inf, (count,))

        known = args.known
        if parts and parts == self._choices and "masked" not in known.sizes:  # only a reset can tell, once a run
            known.sizes["masked"] = self._offered(*self._reset(seed=derive_seed(args.seed))) is not None
            known.probed = True
        self._offers_none = known.probed and not known.sizes["masked"]
        self.sizes = dataclasses.replace(self.sizes, masked=known.sizes.get("masked", False))
        self.mask = np.ones(count * self.sizes.masked, bool)  # the legal choices now; empty without masks

    def _note_state(self) -> None:
        with suppress(*[AttributeError] if self._obs is None else []):  # its first reset may be what makes that state
            self.state_before_reset = self.own_state()

    def rewind(self) -> Self:
        """Go back to the state that it began with."""
        self.load_own_state(self._first_state)
        self.step_cap, self.closed = None, False
        return self

    def _reset(self, **kwargs: Any) -> Any:
        reset = partial(first_reset, self.env, self._id) if self._obs is None else self.env.reset
        self._note_state()
        result = checked_result(self._id, "reset", self._guard(reset, **kwargs))
        self._first_state = self._first_state or self.own_state()
        return result

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self._reset(**kwargs)
        self._length, self.was_cut, self._obs = 0, False, self._observation(obs)
        self._read_mask(obs, info)
        return self._obs, info if isinstance(info, dict) else {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        pending.obey()
        return self.step_native(self.native_action(action))

    def step_native(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = checked_result(self._id, "step", self._guard(self.env.step, action))
        if not isinstance(reward, float):
            reward = self._one_number("reward", reward)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = self._flag("`terminated`", terminated), self._flag("`truncated`", truncated)
        self._length += 1
        if self._limit:
            truncated |= self._length == self._limit
        elif not (terminated or truncated):  # a deterministic policy can loop for ever
            truncated = self.was_cut = self._length == self.step_cap
            if self._length > LONGEST_EPISODE:
                raise TrainingError(f"an episode has passed {LONGEST_EPISODE:,} steps: give --max-episode-steps")
        self.info = info if isinstance(info, dict) else {}
        if terminated or truncated:  # the reset may write into the same dictionary
            self.info = dict(self.info)
        else:
            self._read_mask(obs, info)
        before, self._obs = self._obs, self._observation(obs)
        if terminated and not self.sizes.image:  # nothing learns from this one, so a solver may have blown up
            self._obs = np.where(np.abs(self._obs) < 3e38, self._obs, before)
        return self._obs, float(reward), terminated, truncated, self.info

    def render(self) -> Any:
        return self._guard(self.env.render)

    def close(self) -> None:
        if not (self.closed or self.stays_open):
            self._guard(self.env.close)
        self.closed = True

    def close_for_good(self) -> None:
        self._guard(self.env.close)

    def own_state(self) -> list[Any]:
        """Of each layer that has `state_dict`."""
        return [packed(self._guard(layer.state_dict), f"{self._id}'s state") for layer in self.stateful]

    def load_own_state(self, states: list[Any]) -> None:
        if states and not self._first_state:  # which its first reset makes
            self._reset(seed=0)
        for layer, state in zip(self.stateful, unpacked(states), strict=False):
            self._guard(layer.load_state_dict, state)

    def native_action(self, action: Any) -> Any:
        """An action, or a batch of them, as the environment takes it."""
        space, sizes = self._actions, self.sizes
        if not self._choices:
            return sizes.in_space(action, action.shape[:-1])
        if isinstance(space, Discrete):
            return action + (space.start - sum(sizes.starts))
        parts = np.asarray(action) - np.array(sizes.starts or 0)
        if not sizes.choices[1:]:
            parts = np.stack(np.unravel_index(parts.reshape(np.shape(action)), self._choices), axis=-1)
        return (parts.reshape(parts.shape[:-1] + space.shape) + getattr(space, "start", 0)).astype(space.dtype)

    def logged_info(self) -> dict[str, float]:
        """`is_success` and the values that --log-info names, from the last step's info."""
        numbers = {key: _number(self.info.get(key)) for key in self.info_keys}
        if numbers["is_success"] is not None and math.isnan(numbers["is_success"]):
            numbers["is_success"] = 0.0
        for key in self._logged:
            if numbers[key] is None:
                keys = ", ".join(map(str, self.info)) or "nothing"
                say_once(f"--log-info: an episode ended with no single number as `{key}`. Its info has {keys}.")
        return {key: number for key, number in numbers.items() if number is not None}

    def _offered(self, obs: Any, info: Any) -> Any:
        """The mask of the legal actions, in any of the three usual places."""
        for source in (info, obs):
            if isinstance(source, dict) and "action_mask" in source:
                return source["action_mask"]
        return self.env.get_wrapper_attr("action_masks")() if self.env.has_wrapper_attr("action_masks") else None

    def _read_mask(self, obs: Any, info: Any) -> None:
        if self.sizes.masked:
            mask = self._offered(obs, info)
            if (legal := self.sizes.legal(mask, rows=1)) is None:
                values = f"a value for each of {self.sizes.act_dim} choices, 1 if legal and 0 if not"
                raise breach(self._id, f"must give a mask from every reset and step, with {values}", mask)
            self.mask = legal[0]
        elif self._offers_none and isinstance(info, dict) and "action_mask" in info:
            raise UsageError(f"{self._id} gives an action_mask, but its first reset did not: give it from every reset")

    def _observation(self, obs: Any) -> np.ndarray:
        seen = self._seen
        try:
            if self.sizes.image:
                plain = as_pixels(channels_first(obs), max(self.sizes.brightest))
            else:
                flat = obs if isinstance(seen, Box) else gym.spaces.flatten(self._exact, obs)
                plain = np.array(flat, self._dtype).ravel()
            # A Discrete one below its range would be flattened without complaint, as if counted from the end.
            if plain.shape == self.sizes.obs_shape and not (isinstance(seen, Discrete) and obs < seen.start):
                return plain
        except (ValueError, TypeError, LookupError):
            pass
        raise breach(self._id, f"declared observations in {seen}", obs)

    def _flag(self, what: str, value: Any) -> bool:
        return bool(value if value is None or isinstance(value, bool | np.bool_) else self._one_number(what, value))

    def _one_number(self, what: str, value: Any) -> float:
        if (number := _number(value)) is None:
            raise breach(self._id, f"must give one number as its {what}", value)
        return number


def _number(value: Any) -> float | None:
    try:
        return None if value is None else np.asarray(value, float).item()
    except (ValueError, TypeError):
        return None

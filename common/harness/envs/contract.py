"""Gymnasium's contract: an environment that breaks it is refused, with what it declared and what it gave."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from common.harness.errors import Divergence, TrainingError, UsageError

_RESULTS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}


def describe(value: Any) -> str:
    if getattr(value, "shape", ()):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {describe(part)}" for key, part in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return reprlib.repr(value)


def breach(env_id: str, promise: str, value: Any) -> UsageError:
    promise = " ".join(promise.split())  # a space prints its bounds over several lines
    return UsageError(f"{env_id} {promise}, but gave {describe(value)}: mend the environment, or wrap it")


def checked(env_id: str, method: str, result: Any) -> Any:
    """What `reset` or `step` returned, if it has as many parts as it should."""
    parts = _RESULTS[method]
    if isinstance(result, tuple | list) and len(result) == len(parts):
        return result
    raise breach(env_id, f"must return ({', '.join(parts)}) from {method}()", result)


def checked_reset(env: gym.Env[Any, Any], env_id: str, **kwargs: Any) -> Any:
    try:
        return checked(env_id, "reset", env.reset(**kwargs))
    except TypeError as error:
        if not re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise
        raise UsageError(f"{env_id} must accept reset(seed=None, options=None), but {error}") from None


def declared_space(env: gym.Env[Any, Any], env_id: str, name: str) -> gym.Space[Any]:
    space = getattr(env, name, None)
    if not isinstance(space, gym.Space):
        raise breach(env_id, f"must have a gymnasium.Space as its {name}", space)
    return space


class CheckedStep(gym.Wrapper[Any, Any, Any, Any]):
    """`TimeLimit` unpacks each step, and would fail with a traceback before our own check could name the cause."""

    def __init__(self, env: gym.Env[Any, Any], env_id: str) -> None:
        super().__init__(env)
        self._id = env_id

    def step(self, action: Any) -> Any:
        return checked(self._id, "step", self.env.step(action))


def require_finite(where: str, **arrays: np.ndarray | float) -> None:
    for name, array in arrays.items():
        if np.count_nonzero(np.isfinite(array)) < np.size(array):
            if name == "action":
                raise Divergence(f"non-finite action {where}: the policy has diverged")
            raise TrainingError(f"non-finite {name} {where}: check the environment")

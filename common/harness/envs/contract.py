"""Gymnasium's contract: an environment that breaks it is refused, with what it declared and what it gave."""

import os
import re
import reprlib
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from common.harness.errors import Divergence, TrainingError, UsageError, first_line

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


def checked_result(env_id: str, method: str, result: Any) -> Any:
    """What `reset` or `step` returned, if it has as many parts as it should."""
    parts = _RESULTS[method]
    if isinstance(result, (tuple, list)) and len(result) == len(parts):
        return result
    raise breach(env_id, f"must return ({', '.join(parts)}) from {method}()", result)


def first_reset(env: gym.Env[Any, Any], env_id: str, **kwargs: Any) -> Any:
    """If it fails with a seed and works without one, the seed is the cause."""
    try:
        return env.reset(**kwargs)
    except Exception as error:
        if re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise UsageError(f"{env_id} must accept reset(seed=None, options=None), but {error}") from None
        env.reset()
        cure = "wrap it, so that reset() takes any seed under 2^31 into its own range, as in seed % count"
        raise UsageError(f"{env_id} refuses the seed {kwargs.get('seed')} ({first_line(error)}): {cure}") from error


class Guard:
    """Calls an environment's code, which may not end the process, and has a current folder of its own."""

    folder: str | None = None  # where it has gone, if it has left ours

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ours = os.getcwd()
        try:
            if self.folder:
                os.chdir(self.folder)
            return function(*args, **kwargs)
        except (SystemExit, CancelledError) as error:
            raise TrainingError(f"the environment has given up, with {error!r}") from error
        finally:
            try:
                self.folder = None if (now := os.getcwd()) == ours else now
            except FileNotFoundError:  # it has deleted its folder
                self.folder = ours
            if self.folder:
                os.chdir(ours)


def layers(env: Any) -> Iterator[Any]:
    """Each wrapper, from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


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
        return checked_result(self._id, "step", self.env.step(action))


def require_finite(where: str, **arrays: np.ndarray | float) -> None:
    for name, array in arrays.items():
        if np.count_nonzero(np.isfinite(array)) < np.size(array):
            if name == "action":
                raise Divergence(f"non-finite action {where}: the policy has diverged")
            raise TrainingError(f"non-finite {name} {where}: check the environment")

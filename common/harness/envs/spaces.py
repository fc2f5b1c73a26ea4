"""Observations and actions as the networks see them."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from common.harness.envs.contract import describe
from common.harness.errors import UsageError

_SMALLEST_IMAGE = 36  # the side below which the Nature CNN has no output
_Act = TypeVar("_Act", bound=Callable[..., np.ndarray])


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
        middle, radius = self.middle_and_radius
        return middle + radius * actions

    def in_words(self) -> str:
        shape = "×".join(map(str, self.obs_shape))
        actions = f"{self.act_dim} discrete actions" if self.discrete else f"actions from {self.low} to {self.high}"
        return f"observations of size {shape} and {actions}"

    @cached_property
    def middle_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.array(self.low), np.array(self.high)
        return (high + low) / 2, (high - low) / 2


class Bounds(torch.nn.Module):
    """The networks' actions live in [−1, 1]; the buffer's and the environment's in each dimension's own bounds."""

    middle: Tensor
    radius: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        for name, value in zip(("middle", "radius"), sizes.middle_and_radius, strict=True):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def to_env(self, actions: Tensor) -> Tensor:
        return self.middle + self.radius * actions

    def to_unit(self, actions: Tensor) -> Tensor:
        return (actions - self.middle) / self.radius.clamp(min=1e-12)  # a dimension may be fixed


def channels_first(picture: np.ndarray) -> np.ndarray:
    """A picture, or a stack of them, as (channels, height, width). The channels are the short axis."""
    picture = np.atleast_3d(picture)
    if picture.shape[-1] < picture.shape[-3]:
        picture = np.moveaxis(picture, -1, -3)
    return picture.reshape(-1, *picture.shape[-2:])


def image_shape(shape: tuple[int, ...], stacks: bool) -> tuple[int, ...] | None:
    """The shape in which a CNN reads uint8 observations of this shape, if it can. `stacks` allows a fourth axis."""
    if not 2 <= len(shape) <= 3 + stacks:
        return None
    image = channels_first(np.empty(shape, np.uint8)).shape
    return image if min(image[1:]) >= _SMALLEST_IMAGE else None


def any_batch(act: _Act) -> _Act:
    """Let an agent's `act` take one observation or a batch, flat or in the environment's own shape."""

    @wraps(act)
    def reshaped(agent: Any, obs: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        wanted = agent.sizes.obs_shape
        if getattr(obs, "shape", ())[1:] == wanted:
            return act(agent, obs, *args, **kwargs)
        batch, leading = _as_batch(obs, wanted)
        actions = act(agent, batch, *args, **kwargs)
        return actions.reshape(leading + actions.shape[1:])

    return cast(_Act, reshaped)


def _as_batch(obs: Any, wanted: tuple[int, ...]) -> tuple[np.ndarray, tuple[int, ...]]:
    """`obs` as (batch, *wanted), and its axes that count observations: none for a single one."""
    with suppress(TypeError, ValueError):
        array = np.asarray(obs, np.uint8 if wanted[1:] else float)
        for count in dict.fromkeys([1, 0, *range(2, array.ndim)]):  # a batch is the likeliest reading
            own = array.shape[count:]
            if array.ndim >= count and math.prod(own) == math.prod(wanted):
                rows = array.reshape(-1, *own)
                rows = np.array([channels_first(row) for row in rows]) if wanted[1:] else rows.reshape(-1, *wanted)
                if rows.shape[1:] == wanted:
                    return rows, array.shape[:count]
    shape = ", ".join(map(str, ("batch", *wanted)))
    raise UsageError(
        f"act takes observations of shape ({shape}), not {describe(obs)}: "
        "pass each Dict, Tuple or Discrete one through gymnasium.spaces.flatten(env.observation_space, obs)"
    )

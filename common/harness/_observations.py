"""Observations as the networks take them: which are images, and the batches that `act` accepts."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from common.harness._contract import describe
from common.harness.errors import UsageError

_SMALLEST_IMAGE = 36  # the side below which the Nature CNN has no output
_Act = TypeVar("_Act", bound=Callable[..., np.ndarray])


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

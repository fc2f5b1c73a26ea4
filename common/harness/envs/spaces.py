"""Observations and actions as the networks see them."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, wraps
from itertools import groupby
from typing import Any, TypeVar, cast

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from common.harness.envs.contract import describe
from common.harness.errors import UsageError

ILLEGAL = -1e8  # the logit of a choice that must not be made
_NO_BOUND = 1e30  # bounds like float32's maximum stand for none
_SMALLEST_IMAGE = 36  # the side below which the Nature CNN has no output
_Act = TypeVar("_Act", bound=Callable[..., np.ndarray])


@dataclass(frozen=True)
class Sizes:
    """All that a network needs to know of an environment."""

    obs_shape: tuple[int, ...]  # (features,), or (channels, height, width) for uint8 images
    act_dim: int  # action dimensions, or the choices of all of a discrete action's parts together
    discrete: bool = False
    low: tuple[float, ...] = ()  # the bounds of each action dimension
    high: tuple[float, ...] = ()
    choices: tuple[int, ...] = ()  # of each part of a discrete action
    masked: bool = field(default=False, compare=False)  # whether the environment says which choices are legal
    stretched: bool = field(default=True, compare=False)  # whether [−1, 1] stands for a dimension's bounds
    brightest: tuple[int, ...] = field(default=(255,), compare=False)  # the bound of each channel of an image
    layout: tuple[tuple[str, int, int, str], ...] = field(default=(), compare=False)  # key, start, stop and encoding
    starts: tuple[int, ...] = field(default=(), compare=False)  # the first choice of each part
    act_shape: tuple[int, ...] | None = field(default=None, compare=False)  # of the action space
    act_dtype: str | None = field(default=None, compare=False)

    @property
    def obs_dim(self) -> int:
        return math.prod(self.obs_shape)

    @property
    def image(self) -> bool:
        return len(self.obs_shape) == 3

    @cached_property
    def bounded(self) -> bool:
        """Whether actions can be squashed into the bounds."""
        return not self.discrete and all(abs(bound) < _NO_BOUND for bound in self.low + self.high)

    @cached_property
    def middle_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """A dimension that lacks a bound has the radius 1, around 0 or its bound that is nearest to 0."""
        low, high = np.clip([self.low, self.high], -_NO_BOUND, _NO_BOUND)
        both = (np.abs([low, high]) < _NO_BOUND).all(0)
        return np.where(both, (high + low) / 2, np.clip(0, low, high)), np.where(both, (high - low) / 2, 1)

    @cached_property
    def narrow(self) -> np.ndarray:
        """The action dimensions whose range float32 cannot resolve beside its offset."""
        middle, radius = self.middle_and_radius
        return np.flatnonzero((radius > 0) & (radius < 1e-5 * np.abs(middle)))

    def stretch(self, actions: Any) -> Any:
        """The networks' actions as `Envs` takes them: from [−1, 1] to the bounds, or counting from the first choice."""
        if self.discrete:
            actions = actions + np.array(self.starts) if any(self.starts) else actions
            return actions[:, 0] if actions.shape[1:] == (1,) else actions
        middle, radius = self.middle_and_radius
        return middle + radius * actions if self.stretched and self.low else actions

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.array([self.low or [-np.inf], self.high or [np.inf]])

    def in_space(self, actions: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        """Stretched actions as `env.step` takes them. `leading` are the axes that count them."""
        if not self.discrete:
            actions = np.minimum(np.maximum(actions, self._bounds[0]), self._bounds[1])
        shape = actions.shape[1:] if self.act_shape is None else self.act_shape
        return np.asarray(actions, self.act_dtype).reshape(leading + shape)[()]

    def legal(self, mask: Any, rows: int) -> np.ndarray | None:
        """A mask as (rows, act) booleans, if it is one. A part with no legal choice gets its first, as in Gymnasium."""
        with suppress(TypeError, ValueError):
            values = np.reshape(np.hstack(mask) if type(mask) in (tuple, list) else mask, (rows, self.act_dim))
            legal, firsts = values.astype(bool), np.cumsum((0, *self.choices[:-1]))
            if (legal == values).all():
                legal[:, firsts] |= ~np.logical_or.reduceat(legal, firsts, axis=1)
                return legal
        return None

    def blocks(self, logits: Tensor) -> list[Tensor]:
        """(batch, act) -> a (batch, parts, choices) view for each run of neighbouring parts that are equally large."""
        shapes = [(len(list(run)), choices) for choices, run in groupby(self.choices)]
        pieces = logits.split([parts * choices for parts, choices in shapes], dim=1)
        return [piece.unflatten(1, shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def by_part(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        """(batch, act) -> (batch, parts, most choices). Illegal choices, and the padding, get no chance."""
        if self.masked:
            logits = logits.where(masks, ILLEGAL)  # type: ignore[arg-type]
        padded = [
            pad(block, (0, max(self.choices) - block.shape[2]), value=2 * ILLEGAL) for block in self.blocks(logits)
        ]
        return torch.cat(padded, dim=1)

    def pixels(self, images: Tensor) -> Tensor:
        """uint8 images, (batch, channels, height, width), from 0 to 1."""
        if len(set(self.brightest)) == 1:
            return images.to(torch.float32, copy=True).div_(self.brightest[0])  # `/` would allocate twice
        return torch.stack([images[:, channel] / bound for channel, bound in enumerate(self.brightest)], dim=1)

    def in_words(self) -> str:
        shape, choices = "×".join(map(str, self.obs_shape)), "×".join(map(str, self.choices))
        actions = f"{choices} discrete actions" if self.discrete else f"actions from {self.low} to {self.high}"
        return f"observations of size {shape} and {actions}"


class Bounds(torch.nn.Module):
    """The networks' actions live in [−1, 1]; the buffer's and the environment's in each dimension's own bounds."""

    middle: Tensor
    radius: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        for number in sizes.narrow:
            cure = "wrap the environment in gymnasium.wrappers.RescaleAction"
            raise UsageError(f"float32 cannot resolve the range of action {number} beside its offset: {cure}")
        for name, value in zip(("middle", "radius"), sizes.middle_and_radius, strict=True):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def to_env(self, actions: Tensor) -> Tensor:
        return self.middle + self.radius * actions

    def to_unit(self, actions: Tensor) -> Tensor:
        return (actions - self.middle) / self.radius.where(self.radius > 0, 1)  # a dimension may be fixed


def channels_first(picture: np.ndarray) -> np.ndarray:
    """A picture, or a stack of them, as (channels, height, width). The channels are the short axis."""
    picture = np.atleast_3d(picture)
    if picture.shape[-1] < picture.shape[-3]:
        picture = np.moveaxis(picture, -1, -3)
    return picture.reshape(-1, *picture.shape[-2:])


def as_pixels(picture: np.ndarray, brightest: int = 255) -> np.ndarray:
    if picture.dtype != np.uint8:
        low, high = picture.min(), picture.max()
        if low < 0 or high > 255 or (picture.dtype.kind == "f" and 0 < high <= 1 < brightest):
            found = f"pictures were declared as uint8, but are {picture.dtype} from {low:g} to {high:g}"
            raise UsageError(f"{found}: scale them to the declared bounds, or declare them as they are")
        picture = picture.round() if picture.dtype.kind == "f" else picture
    return picture.astype(np.uint8, order="C")


def image_shape(shape: tuple[int, ...], stacks: bool) -> tuple[int, ...] | None:
    """The shape in which a CNN reads uint8 observations of this shape, if it can. `stacks` allows a fourth axis."""
    if not 2 <= len(shape) <= 3 + stacks:
        return None
    image = channels_first(np.empty(shape, np.uint8)).shape
    return image if min(image[1:]) >= _SMALLEST_IMAGE else None


def any_batch(act: _Act) -> _Act:
    """Let an agent's `act` take one observation or a batch, flat or in the environment's own shape, and their masks.

    What it returns is then what `env.step` takes.
    """

    @wraps(act)
    def reshaped(agent: Any, obs: Any, *args: Any, mask: Any = None, **kwargs: Any) -> np.ndarray:
        batch, leading = _as_batch(obs, agent.sizes.obs_shape)
        if agent.sizes.masked:
            kwargs["mask"] = agent.sizes.legal(mask, len(batch))
            if kwargs["mask"] is None:
                values = f"{agent.sizes.act_dim} values for each observation, 1 if legal and 0 if not"
                raise UsageError(f"this policy needs mask=, with {values}")
        elif mask is not None:
            raise UsageError("this policy was trained without masks: drop mask=")
        return agent.sizes.in_space(act(agent, batch, *args, **kwargs), leading)

    return cast(_Act, reshaped)


def _as_batch(obs: Any, wanted: tuple[int, ...]) -> tuple[np.ndarray, tuple[int, ...]]:
    """`obs` as (batch, *wanted), and its axes that count observations: none for a single one."""
    with suppress(TypeError, ValueError):
        array = as_pixels(np.asarray(obs), brightest=1) if wanted[1:] else np.asarray(obs, float)
        if array.shape[1:] == wanted:
            return array, array.shape[:1]
        for count in [0] if array.shape == wanted else [1, 0, *range(2, array.ndim)]:  # a batch is the likeliest
            own = array.shape[count:]
            if array.ndim >= count and math.prod(own) == math.prod(wanted):
                rows = array.reshape(-1, *own)
                rows = np.array([channels_first(row) for row in rows]) if wanted[1:] else rows.reshape(-1, *wanted)
                if rows.shape[1:] == wanted:
                    return rows, array.shape[:count]
    shape = ", ".join(map(str, ("batch", *wanted)))
    cure = "pass each Dict, Tuple or Discrete one through gymnasium.spaces.flatten(env.observation_space, obs)"
    raise UsageError(f"act takes observations of shape ({shape}), not {describe(obs)}: {cure}")


def layout_of(space: gym.Space[Any], key: str = "", start: int = 0) -> Iterator[tuple[str, int, int, str]]:
    """Where `gymnasium.spaces.flatten` puts each part of an observation, and whether as one-hot."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for name, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from layout_of(part, f"{key}[{name!r}]", start)
            start += gym.spaces.flatdim(part)
    else:
        one_hot = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
        yield f"obs{key}", start, start + gym.spaces.flatdim(space), f"one-hot of {space}" if one_hot else "values"

"""From an environment's declared spaces to the `Sizes` of its networks."""

import math
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from common.harness.envs.spaces import Sizes, channels_first, image_shape, layout_of
from common.harness.errors import UsageError
from common.harness.flags import RunArgs


def measure(seen: Any, actions: Any, images: bool, args: RunArgs) -> Sizes:
    """What the spaces say; but a saved policy goes on reading them as it learned to."""
    known, choices = args.known.sizes, choices_of(actions)
    pixels = images and isinstance(seen, Box) and seen.dtype == np.uint8
    image = image_shape(seen.shape, stacks=not args.raw_frames) if pixels else None
    shape = image or (_flat_size(seen, args.env_id),)
    brightest = tuple(channels_first(seen.high).max((1, 2)).clip(1).tolist()) if image else (255,)
    more: dict[str, Any] = {"brightest": known.get("brightest", brightest), "layout": tuple(layout_of(seen))}
    if choices[1:] and known.get("choices") == (math.prod(choices),):  # one choice among all the combinations
        return Sizes(shape, math.prod(choices), True, choices=known["choices"], **more)
    more |= {"act_shape": actions.shape, "act_dtype": str(actions.dtype)}
    if choices:
        starts = np.broadcast_to(getattr(actions, "start", 0), actions.shape).ravel().tolist()
        return Sizes(shape, sum(choices), True, choices=choices, starts=known.get("starts", tuple(starts)), **more)
    if not (isinstance(actions, Box) and np.issubdtype(actions.low.dtype, np.floating)):
        raise UsageError(f"no script handles {args.env_id}'s {actions}: wrap it as Discrete or float Box")
    low, high = (tuple(bound.ravel().tolist()) for bound in (actions.low, actions.high))
    return Sizes(shape, len(low), False, low, high, stretched=known.get("stretched", True), **more)


def _flat_size(space: gym.Space[Any], env_id: str) -> int:
    with suppress(NotImplementedError):  # a space of somebody's own need not say
        if space.is_np_flattenable:
            return gym.spaces.flatdim(space)
    cure = "register a factory that wraps it, as with FilterObservation or MiniGrid's ImgObsWrapper"
    raise UsageError(f"{env_id} has observations of no fixed size ({' '.join(str(space).split())}): {cure}")


def in_float64(space: Any) -> Any:
    """`flatten` casts each Box to its declared type, which is often float32 only because that is the default."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, in_float64(part)) for key, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return gym.spaces.Tuple(map(in_float64, space))
    return Box(-np.inf, np.inf, space.shape, np.float64) if isinstance(space, Box) else space


def choices_of(space: gym.Space[Any]) -> tuple[int, ...]:
    """How many values each part of a discrete action has. Other actions have no such parts."""
    if isinstance(space, MultiBinary):
        return (2,) * math.prod(space.shape)
    if isinstance(space, Discrete | MultiDiscrete):
        return tuple(np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist())
    return ()

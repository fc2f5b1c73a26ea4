"""What an environment may do within Gymnasium's contract, or nearly, and still leave a policy blind. It gets a line."""

from typing import Any

import gymnasium as gym
import numpy as np

from common.harness.errors import UsageError, say_once

_STEPS = 64  # that are looked at


def as_pixels(picture: np.ndarray, env_id: str) -> np.ndarray:
    if picture.dtype != np.uint8:
        found = f"{env_id} declared uint8 pictures, but gave {picture.dtype} ones"
        if picture.dtype.kind == "f" and 0 < picture.max() <= 1:
            raise UsageError(f"{found} from 0 to 1: multiply them by 255, or declare them as they are")
        say_once(f"{found}: they are read as whole numbers from 0 to 255.")
        picture = picture.round().clip(0, 255)
    return picture.astype(np.uint8, order="C")


class FirstSteps:
    """Looks for masks of legal actions, and for a signal that the cast to float32 erases."""

    def __init__(self, env: gym.Env[Any, Any], env_id: str, flattened: bool) -> None:
        self.left = _STEPS
        self._id, self._space, self._flattened = env_id, env.observation_space, flattened
        self._masks = env.has_wrapper_attr("action_masks") or "action_mask" in getattr(self._space, "spaces", ())
        self._seen: list[Any] = []

    def see(self, obs: Any, info: dict[str, Any]) -> None:
        self.left -= 1
        if self._masks or "action_mask" in info:
            say_once(f"{self._id} offers a mask of the legal actions. Masks are not used: any action may be chosen.")
        if self._flattened:
            is_box = isinstance(self._space, gym.spaces.Box)
            self._seen.append(np.array(obs if is_box else gym.spaces.flatten(self._space, obs), float).ravel())
        if self._seen and not self.left:
            seen, self._seen = np.array(self._seen), []
            size, span = np.abs(seen).max(0), np.ptp(seen, axis=0)
            # float32 has about 7 digits. A span in the 12th is more likely to be float64's own rounding.
            for dimension in np.flatnonzero((1e-12 * size < span) & (span < 5e-7 * size))[:1]:
                cure = "subtract its offset in the environment"
                say_once(f"Observation {dimension} of {self._id} varies by less than float32 can resolve: {cure}.")

"""A user's environment that costs next to nothing, as echo:Echo-v0. On it, speed.py times the library alone."""

from typing import Any

import gymnasium as gym
import numpy as np


class Echo(gym.Env[np.ndarray, np.ndarray]):
    """Four times, see a number and answer with it."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.time, self.number = 0, self.np_random.uniform(-0.8, 0.8)
        return np.array([self.number], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = (1 - abs(float(action[0]) - self.number)) / 4
        self.time, self.number = self.time + 1, self.np_random.uniform(-0.8, 0.8)
        return np.array([self.number], np.float32), reward, self.time == 4, False, {}


gym.register("Echo-v0", Echo)  # type: ignore[arg-type]

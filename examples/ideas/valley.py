"""Does DDPG's learned covariance find the direction in which noise is free?

    python examples/ideas/valley.py

The task is a toy. It has one step and two actions, and pays −10·(a₀ + a₁)². So noise costs nothing along the valley
a₀ = −a₁. As a control, a second task pays −10·(a₀ − a₁)², and its valley runs the other way.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from experiment import by_seed, print_header, print_row, read_table, trained

import ddpg_replay

SMALL = {"hidden_size": 32, "learning_starts": 300, "episodes": 0}


class Valley(gym.Env[np.ndarray, np.ndarray]):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, sign: int) -> None:
        self.sign = sign

    def reset(self, **_: Any) -> tuple[np.ndarray, dict]:
        return np.zeros(1), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        return np.zeros(1), -10 * float(action[0] + self.sign * action[1]) ** 2, True, False, {}


gym.register("Valley-v0", Valley)  # type: ignore[arg-type]


def learned(sign: int, seed: int, steps: int = 1500) -> tuple[float, float, float]:
    """Over the last 200 steps: the correlation β, the reward, and the reward if the two actions were independent."""
    task = {"env_id": "Valley-v0", "env_kwargs": {"sign": sign}}
    with trained(ddpg_replay, total_timesteps=steps, seed=seed, **task, **SMALL) as folder:
        log = read_table(folder / "experiences_log.txt")[-200:]
    every_pairing = log["a_0"][:, None] + sign * log["a_1"]
    return log["a_beta_0"].mean(), log["r"].mean(), -10 * np.mean(every_pairing**2)


def main(seeds: tuple[int, ...] = (1, 2, 3)) -> None:
    print_header("Valley", "Learned correlation", "Reward while exploring", "The same actions, paired at random")
    for title, sign in [("a₀ = −a₁", 1), ("a₀ = a₁", -1)]:
        print_row(title, *map(by_seed, zip(*[learned(sign, seed) for seed in seeds], strict=True)))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

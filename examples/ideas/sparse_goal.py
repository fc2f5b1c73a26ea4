"""Do TD3's two measures of uncertainty help it to find a goal that no reward leads to?

    python examples/ideas/sparse_goal.py

The task is a toy. A point starts in the middle of a square room and has 50 steps. Only a small disc pays. All noise is
white, since noise that is correlated in time would cross the room by itself.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from experiment import by_seed, print_header, print_row, read_table, trained

import td3_uncertainty

SMALL = {"hidden_size": 32, "batch_size": 64, "learning_starts": 200, "snapshot_every": 100, "episodes": 0}
WHITE = {"noise_correlation": 0, "warm_up_correlation": 0}
EXPLORERS: dict[str, dict[str, Any]] = {
    "Gaussian noise": {"exploration": "gaussian"},
    "Dropout's covariance": {"exploration": "covariance"},
    "Gaussian noise and the RND bonus": {"exploration": "gaussian", "rnd_bonus": 1},
}


class Room(gym.Env[np.ndarray, np.ndarray]):
    observation_space = action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, **_: Any) -> tuple[np.ndarray, dict]:
        self.place = np.zeros(2)
        return self.place, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.place = np.clip(self.place + 0.05 * action, -1, 1)
        arrived = bool(np.linalg.norm(self.place - [0.7, -0.3]) < 0.2)
        return self.place, float(arrived), arrived, False, {}


gym.register("Room-v0", Room, max_episode_steps=50)  # type: ignore[arg-type]


def explored(explorer: str, seed: int, steps: int = 1500) -> tuple[str, int]:
    """The step of the first success, and how many of the room's 100 tiles the run has visited."""
    flags = SMALL | WHITE | EXPLORERS[explorer]
    with trained(td3_uncertainty, env_id="Room-v0", total_timesteps=steps, seed=seed, **flags) as folder:
        log = read_table(folder / "experiences_log.txt")
    successes = log["Step"][log["r"] > 0]
    visits, *_ = np.histogram2d(log["o2_0"], log["o2_1"], bins=10, range=[(-1, 1), (-1, 1)])
    return f"{successes[0]:,.0f}" if len(successes) else "never", int(np.count_nonzero(visits))


def main(seeds: tuple[int, ...] = (1, 2, 3, 4)) -> None:
    print_header("Exploration", "Step of the first success", "Tiles visited, of 100")
    for explorer in EXPLORERS:
        firsts, tiles = zip(*[explored(explorer, seed) for seed in seeds], strict=True)
        print_row(explorer, by_seed(firsts, ""), by_seed(tiles, "d"))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""Running statistics, on the host and in float64, for observations and rewards; and how well a critic fits."""

from typing import Any

import numpy as np
import torch


def explained_variance(values: torch.Tensor, returns: torch.Tensor) -> torch.Tensor:
    """1 − Var(R − V)/Var(R): 1 for a perfect critic, 0 for a constant one, and negative for a worse one."""
    return 1 - (returns - values).var() / returns.var().clamp(min=1e-8)


class RunningStats(torch.nn.Module):
    """The mean and variance of everything seen so far. A module, so that it is saved with the agent that holds it."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.count, self.mean, self.var = 0, np.zeros(shape), np.ones(shape)

    def update(self, batch: np.ndarray) -> None:
        self.merge(len(batch), batch.mean(0, dtype=np.float64), batch.var(0, dtype=np.float64))

    def merge(self, count: int, mean: np.ndarray, var: np.ndarray) -> None:
        """Take in another sample's moments (Chan, Golub and LeVeque's parallel update)."""
        self.count += count
        share, shift = count / self.count, mean - self.mean
        self.mean = self.mean + share * shift
        self.var = (1 - share) * self.var + share * var + share * (1 - share) * shift**2

    def normalize(self, values: np.ndarray, clip: float = 10.0) -> np.ndarray:
        return ((values - self.mean) / np.sqrt(self.var + 1e-8)).clip(-clip, clip).astype(np.float32)

    def get_extra_state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": torch.tensor(self.mean), "var": torch.tensor(self.var)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.var = state["count"], state["mean"].numpy().copy(), state["var"].numpy().copy()


class RewardScaler(torch.nn.Module):
    """Divides rewards by the spread of the running discounted return, so that value targets are of order 1."""

    def __init__(self, num_envs: int, gamma: float, clip: float = 10.0) -> None:
        super().__init__()
        self.gamma, self.clip, self.stats, self._returns = gamma, clip, RunningStats(), np.zeros(num_envs)

    def forward(self, rewards: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Take in a rollout, (steps, envs), and return its scaled rewards."""
        returns = np.empty_like(rewards)
        for step in range(len(rewards)):
            returns[step] = self.gamma * self._returns + rewards[step]
            self._returns = returns[step] * ~done[step]
        self.stats.update(returns.ravel())
        return (rewards / np.sqrt(self.stats.var + 1e-8)).clip(-self.clip, self.clip)

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self._returns)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._returns = state.numpy().copy()

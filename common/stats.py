"""Running statistics for observations and rewards, and how well a critic fits."""

from typing import Any

import numpy as np
import torch


def explained_variance(values: torch.Tensor, returns: torch.Tensor) -> torch.Tensor:
    """1 − Var(R − V)/Var(R): 1 for a perfect critic, 0 for a constant one, and negative for a worse one."""
    return 1 - (returns - values).var() / returns.var().clamp(min=1e-8)


class RunningStats(torch.nn.Module):
    """The mean and variance of everything seen so far, on the host. A module, so that it is saved with its agent."""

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

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.var + 1e-8)

    def normalize(self, values: np.ndarray, clip: float = 10.0) -> np.ndarray:
        return ((values - self.mean) / self.std).clip(-clip, clip).astype(np.float32)

    def normalize_tensor(self, values: torch.Tensor, clip: float = 10.0) -> torch.Tensor:
        return ((values.double() - torch.tensor(self.mean)) / torch.tensor(self.std)).clip(-clip, clip).float()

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


class RunningUnits(torch.nn.Module):
    """Rows in units of their own running spread, on the device, where a replay buffer's batches are.

    Centred, that is (x − mean)/std within ±10; otherwise x over its root mean square. Nothing is added to the spread,
    which would be large in some units. Until its first update, and if it is not `enabled`, it changes nothing.
    """

    count: torch.Tensor
    mean: torch.Tensor
    var: torch.Tensor
    spread: torch.Tensor

    def __init__(self, width: int, enabled: bool = True, centred: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        self.centred = centred
        self.register_buffer("count", torch.tensor(0), persistent=enabled)
        self.register_buffer("mean", torch.zeros(width), persistent=enabled)
        self.register_buffer("var", torch.zeros(width), persistent=enabled)
        self.register_buffer("spread", torch.ones(width), persistent=enabled)

    def update(self, rows: torch.Tensor) -> None:
        if not self.enabled:
            return
        self.count += len(rows)
        share = len(rows) / self.count
        if self.centred:  # as in `RunningStats.merge`
            var, mean = torch.var_mean(rows, dim=0, correction=0)
            var += (1 - share) * (mean - self.mean).square()
            self.mean.lerp_(mean, share)
        else:
            var = rows.square().mean(0)
        self.var.lerp_(var, share)
        self.spread.copy_(self.var.sqrt().masked_fill(self.var == 0, 1))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if self.enabled and self.centred:
            normalised = (rows - self.mean) / self.spread
            return normalised.clamp(-10, 10).where(self.count > 0, rows)
        return rows / self.spread

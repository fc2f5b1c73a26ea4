"""Running statistics for observations and rewards, and how well a critic fits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_NO_SPREAD = 1e-70  # a variance whose root float32 can barely hold counts as none, and its unit is 1


def explained_variance(values: torch.Tensor, returns: torch.Tensor) -> torch.Tensor:
    """1 − Var(R − V)/Var(R): 1 for a perfect critic, 0 for a constant one, and negative for a worse one."""
    return 1 - (returns - values).var() / returns.var().clamp(min=1e-8)


class RunningStats(torch.nn.Module):
    """The mean and variance of everything seen so far, on the host. A module, so that it is saved with its agent."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.count, self.mean, self.var = 0, np.zeros(shape), np.ones(shape)

    def update(self, batch: np.ndarray) -> None:
        mean = batch.sum(0, np.float64) / len(batch)  # numpy's own `mean` and `var` take thrice as long on few rows
        self.merge(len(batch), mean, np.square(batch - mean).sum(0) / len(batch))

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
    """Divides rewards by the standard deviation of the running discounted return, so that values are of order 1."""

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
        # On the host and in float64: all the rows so far, and those that the four tensors stand for
        self.moments, self.published = (RunningStats((width,)) if enabled else None for _ in range(2))

    def update(self, rows: torch.Tensor | np.ndarray, layers: Sequence[torch.nn.Module] = ()) -> None:
        """`layers` put out values in these units. They are rescaled, or a growing unit would inflate the values."""
        self.track(rows.detach().cpu().numpy() if isinstance(rows, torch.Tensor) else rows, layers, lag=0)

    def track(self, rows: np.ndarray, layers: Sequence[torch.nn.Module] = (), lag: float = 0.01) -> None:
        """A cheaper `update`: the units change once the new rows are `lag` of all, or have widened them by a tenth."""
        if not all(isinstance(layer, torch.nn.Linear) for layer in layers):
            raise TypeError("only nn.Linear layers can follow the unit: name the last layer of each critic")
        now, then = self.moments, self.published
        if now and then:
            now.update(rows.reshape(len(rows), -1))
            if then.count <= (1 - lag) * now.count or np.count_nonzero(self._var(now) > 1.21 * self._var(then)):
                self._publish(now, then, layers)

    def _var(self, moments: RunningStats) -> np.ndarray:
        return moments.var if self.centred else moments.var + moments.mean**2

    @torch.no_grad()
    def _publish(self, now: RunningStats, then: RunningStats, layers: Sequence[torch.nn.Module]) -> None:
        var, old_spread = self._var(now), self.spread.clone()
        self.count.fill_(now.count)
        self.mean.copy_(torch.tensor(now.mean * self.centred).float())
        self.var.copy_(torch.tensor(var).float())
        self.spread.copy_(torch.tensor(np.sqrt(var) + (var < _NO_SPREAD)).float())
        if then.count and self._var(then).min() >= _NO_SPREAD:
            for weights in (weights for layer in layers for weights in layer.parameters()):
                weights.mul_(old_spread / self.spread)
        then.count, then.mean, then.var = now.count, now.mean, now.var

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if self.enabled and self.centred:
            normalised = (rows - self.mean) / self.spread
            return normalised.clamp(-10, 10).where(self.count > 0, rows)
        return rows / self.spread

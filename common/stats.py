"""Running statistics of observations, rewards and advantages, and how well a critic fits.

A task's units must not matter, so nothing is added to a variance. One outlier must not set the scale for good, so one
update can at most double a standard deviation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NO_VARIANCE = 1e-70  # float32 could not hold the root of a smaller one
_ROUNDING = 1e-11  # a standard deviation under this share of the mean is only the noise in a constant's last digits
_GROWTH = 4  # the most that one update multiplies a variance by


def unit(var: Any) -> np.ndarray:
    """What a dimension is divided by: its standard deviation, or 1 if it has none."""
    return np.sqrt(np.where(var > _NO_VARIANCE, var, 1.0))


def _bulk_and_rest(batch: np.ndarray) -> list[np.ndarray]:
    """In each dimension, the nine tenths that are nearest to the median, and the others."""
    nearest_first = np.abs(batch - np.median(batch, axis=0)).argsort(0)
    return np.split(np.take_along_axis(batch, nearest_first, axis=0), [len(batch) * 9 // 10])


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 − Var(R − V)/Var(R): 1 for a perfect critic, 0 for a constant one, and negative for a worse one."""
    return torch.where(returns.var() > 0, 1 - (returns - values).var() / returns.var(), 0)


class RunningStats(torch.nn.Module):
    """The mean and variance of everything seen so far, on the host. A module, so that it is saved with its agent."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.count, self.mean, self.var = 0, np.zeros(shape), np.ones(shape)

    def update(self, batch: np.ndarray) -> None:
        if len(batch) == 1:
            return self.merge(1, batch[0], 0.0)
        # A first batch has no earlier ones to be compared with, so its bulk goes first.
        for rows in _bulk_and_rest(batch) if not self.count and len(batch) >= 100 else [batch]:
            offsets = np.subtract(rows, rows[0], dtype=float)  # so that rounding gives a constant no variance
            mean = offsets.sum(0) / len(rows)  # numpy's own `mean` and `var` take thrice as long on few rows
            self.merge(len(rows), rows[0] + mean, np.square(offsets - mean).sum(0) / len(rows))

    def merge(self, count: int, mean: np.ndarray, var: Any) -> None:
        """Take in another sample's moments (Chan, Golub and LeVeque's parallel update)."""
        share, shift = count / (self.count + count), mean - self.mean
        var = (1 - share) * self.var + share * var + share * (1 - share) * shift**2
        if self.count and np.count_nonzero(wild := var > _GROWTH * self.var):
            wild &= self.var > _NO_VARIANCE  # a dimension that has been constant has no scale to keep
            var = np.where(wild, _GROWTH * self.var, var)
            shift = np.where(wild, np.clip(shift, -unit(var), unit(var)), shift)
        mean = self.mean + share * shift
        var = var * (var > (_ROUNDING * mean) ** 2)
        vars(self).update(count=self.count + count, mean=mean, var=var)  # faster than a module's =

    def forget(self) -> None:
        self.count, self.mean = 0, np.zeros_like(self.mean)

    @property
    def std(self) -> np.ndarray:
        """Infinite before any data, so that a value in unknown units is normalised to 0."""
        return unit(self.var) if self.count else np.full_like(self.var, np.inf)

    def normalize(self, values: np.ndarray, clip: float = 10.0) -> np.ndarray:
        scaled = (values - self.mean) / self.std
        return np.minimum(np.maximum(scaled, -clip), clip).astype(np.float32)  # `clip` takes thrice as long

    def normalize_tensor(self, values: Tensor, clip: float = 10.0) -> Tensor:
        return ((values.double() - torch.tensor(self.mean)) / torch.tensor(self.std)).clip(-clip, clip).float()

    def get_extra_state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": torch.tensor(self.mean), "var": torch.tensor(self.var)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.var = state["count"], state["mean"].numpy().copy(), state["var"].numpy().copy()


class RewardScaler(torch.nn.Module):
    """The scales of an on-policy script's rewards and advantages."""

    def __init__(self, num_envs: int, gamma: float, clip: float | None = None) -> None:
        super().__init__()
        self.gamma, self.clip, self.stats, self.returns = gamma, clip, RunningStats(), np.zeros(num_envs)
        self.rollouts, self.advantage_var = 0, 0.0

    def forward(self, rewards: np.ndarray, done: np.ndarray) -> np.ndarray:
        """A rollout's rewards, (steps, envs), over the standard deviation of the running discounted return."""
        returns = np.empty_like(rewards)
        for step in range(len(rewards)):
            returns[step] = self.gamma * self.returns + rewards[step]
            self.returns[:] = returns[step] * ~done[step]
        self.stats.update(returns.ravel())
        scaled = rewards / self.stats.std
        return scaled.clip(-self.clip, self.clip) if self.clip else scaled

    def standardize(self, advantages: Tensor) -> Tensor:
        """A rollout's advantages, centred, over the standard deviation of about the last 20 rollouts'.

        A batch's own would shrink exactly the batches that hold a rare large loss, and the policy would risk it.
        """
        self.rollouts += 1
        var = self.advantage_var + (advantages.var().item() - self.advantage_var) / min(self.rollouts, 20)
        usual = self.advantage_var or float(_bulk_and_rest(advantages.flatten().cpu().numpy())[0].var(dtype=float))
        self.advantage_var = min(var, _GROWTH * usual or var)
        return (advantages - advantages.mean()) / float(unit(self.advantage_var))

    def get_extra_state(self) -> dict[str, Any]:
        return {"returns": torch.tensor(self.returns), "rollouts": self.rollouts, "advantage_var": self.advantage_var}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.returns = state["returns"].numpy().copy()
        self.rollouts, self.advantage_var = state["rollouts"], state["advantage_var"]


class RunningUnits(torch.nn.Module):
    """Running statistics that are applied on the device, where a replay buffer's batches are.

    Centred, that is (x − mean)/std within ±10; otherwise x over its root mean square. Unless `enabled`, it is x.
    """

    count: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, width: int, enabled: bool = True, centred: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        self.centred = centred
        self.register_buffer("count", torch.tensor(0), persistent=enabled)
        self.register_buffer("mean", torch.zeros(width), persistent=enabled)
        self.register_buffer("spread", torch.ones(width), persistent=enabled)
        # On the host and in float64: the first row, all the rows so far, and those that the three tensors stand for
        self.origin, self.moments, self.published = (RunningStats((width,)) if enabled else None for _ in range(3))

    def shift(self, rows: np.ndarray) -> np.ndarray:
        """Raw rows as float32, less the first that was ever given: a large offset would take all the digits."""
        if self.origin and not self.origin.count:
            self.origin.update(rows[:1])
        return (rows - self.origin.mean if self.origin else rows).astype(np.float32)

    def unshift(self, rows: np.ndarray) -> np.ndarray:
        return rows + self.origin.mean if self.origin else rows

    def normalize_tensor(self, raw: Tensor) -> Tensor:
        """`shift` and then `forward`, in tensors alone."""
        return self((raw.double() - torch.tensor(self.origin.mean) if self.origin else raw).float())

    def update(self, rows: Tensor | np.ndarray, layers: Sequence[torch.nn.Module] = ()) -> None:
        """`layers` put out values on this scale. They are rescaled, or a growing scale would inflate the values."""
        self.track(rows.detach().cpu().numpy() if isinstance(rows, Tensor) else rows, layers, lag=0)

    def track(self, rows: np.ndarray, layers: Sequence[torch.nn.Module] = (), lag: float = 0.01) -> None:
        """A cheaper `update`: the tensors follow once new rows are `lag` of all, or have widened them by a tenth."""
        if not all(isinstance(layer, torch.nn.Linear) for layer in layers):
            raise TypeError("only nn.Linear layers can follow the scale: name the last layer of each critic")
        now, then = self.moments, self.published
        if now and then:
            rows = rows.reshape(len(rows), -1)
            now.update(rows if self.centred else np.concatenate([rows, -rows]))  # whose variance is the mean square
            if then.count <= (1 - lag) * now.count or np.count_nonzero(self._var(now) > 1.21 * self._var(then)):
                self._publish(now, then, layers)

    def forget(self) -> None:
        for stats in filter(None, (self.origin, self.moments, self.published)):
            stats.forget()

    def _var(self, moments: RunningStats) -> np.ndarray:
        var = moments.var if self.centred else moments.var + moments.mean**2
        return var * (var > (_ROUNDING * self.origin.mean) ** 2) if self.origin else var

    @torch.no_grad()
    def _publish(self, now: RunningStats, then: RunningStats, layers: Sequence[torch.nn.Module]) -> None:
        old_spread = self.spread.clone()
        self.count.fill_(now.count)
        self.mean.copy_(torch.tensor(now.mean * self.centred).float())
        self.spread.copy_(torch.tensor(unit(self._var(now))).float())
        if then.count and self._var(then).min() > _NO_VARIANCE:
            for weights in (weights for layer in layers for weights in layer.parameters()):
                weights.mul_(old_spread / self.spread)
        then.count, then.mean, then.var = now.count, now.mean, now.var

    def forward(self, rows: Tensor) -> Tensor:
        if self.enabled and self.centred:
            return ((rows - self.mean) / self.spread).clamp(-10, 10).where(self.count > 0, 0)
        # No value is over √count times the root mean square, but for an outlier that was kept from setting it.
        bound = self.count.sqrt().where(self.count > 0, torch.inf)
        return (rows / self.spread).clamp(-bound, bound)

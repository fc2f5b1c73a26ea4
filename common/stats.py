"""Running statistics of observations, rewards and advantages, and how well a critic fits.

A task's units must not matter, so nothing is added to a variance. One wild value must not set a scale for good, so the
first scale comes from the bulk of the first rows, and later one update can at most double a standard deviation. A large
reward may be what the task is about, so it counts in full at once, and is forgotten only if no other follows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NO_VARIANCE = 1e-70  # float32 could not hold the root of a smaller one
_ROUNDING = 1e-11  # a standard deviation under this share of the mean is only the noise in a constant's last digits
_GROWTH = 4  # the most that one update multiplies a variance by
_EARLY = 100  # the rows that the first scale comes from
_WILD = 100  # a value is wild if it lies this many times as far out as the others


def unit(var: Any) -> np.ndarray:
    """What a dimension is divided by: its standard deviation, or 1 if it has none."""
    return np.sqrt(np.where(var > _NO_VARIANCE, var, 1.0))


def _median(rows: np.ndarray) -> np.ndarray:
    """In each dimension, the middle one of the values themselves."""
    return np.sort(rows, axis=0)[len(rows) // 2].astype(float)


def _tamed(offsets: np.ndarray) -> np.ndarray:
    """With 0 for each offset that is wild beside nine tenths of those that are not 0."""
    departures = np.count_nonzero(offsets, axis=0)
    place = len(offsets) - departures + (departures - 1) * 9 // 10
    usual = np.take_along_axis(np.sort(np.abs(offsets), axis=0), np.array([place]), axis=0)
    return np.where(np.abs(offsets) > _WILD * usual, 0, offsets)


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 − Var(R − V)/Var(R): 1 for a perfect critic, 0 for a constant one, and negative for a worse one."""
    return torch.where(returns.var() > 0, 1 - (returns - values).var() / returns.var(), 0)


class _OnHost(torch.nn.Module):
    """Numbers and arrays, which are named in `SAVED`. It is a module so that they are saved with their agent."""

    SAVED: tuple[str, ...]

    def get_extra_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.SAVED}
        return {k: torch.tensor(v) if isinstance(v, np.ndarray | np.generic) else v for k, v in state.items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        vars(self).update({k: v.numpy().copy() if torch.is_tensor(v) else v for k, v in state.items()})


class RunningStats(_OnHost):
    """The mean and variance of everything seen so far, but for what was wild."""

    SAVED: tuple[str, ...] = ("count", "mean", "var", "early", "lone", "constant", "excess", "excess_until")
    patience = 0  # the rows for which `full_var` waits for another wild value

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.count, self.mean, self.var = 0, np.zeros(shape), np.ones(shape)
        self.early = np.zeros(0)  # all the rows, while they are few
        self.lone, self.constant = np.zeros(shape, bool), np.zeros(shape)  # where a constant has changed just once
        self.excess, self.excess_until = np.zeros(shape), 0  # the squares that `var` has lately left out

    def update(self, batch: np.ndarray) -> None:
        if len(self.early) == self.count < _EARLY:
            return self._start(np.array([*self.early, *batch], float))
        if len(batch) == 1:
            return self.merge(1, batch[0], 0.0)
        offsets = np.subtract(batch, batch[0], dtype=float)  # so that rounding gives a constant no variance
        mean = offsets.sum(0) / len(batch)  # numpy's own `mean` and `var` take thrice as long on few rows
        self.merge(len(batch), batch[0] + mean, np.square(offsets - mean).sum(0) / len(batch))

    def _start(self, rows: np.ndarray) -> None:
        """The first rows have no earlier ones to be compared with, so each is compared with all of them."""
        middle = _median(rows)
        offsets = _tamed(rows - middle)
        self.count, self.lone = 0, np.zeros(middle.shape, bool)
        self.merge(len(rows), middle + offsets.mean(0), offsets.var(0))
        self.early = rows if len(rows) < _EARLY else np.zeros(0)
        self.lone, self.constant = np.count_nonzero(offsets, axis=0) == 1, middle
        self.excess, self.excess_until = len(rows) * (rows.var(0) - offsets.var(0)), len(rows) + self.patience

    def merge(self, count: int, mean: np.ndarray, var: Any) -> None:
        """Take in another sample's moments (Chan, Golub and LeVeque's parallel update)."""
        if np.count_nonzero(self.lone):
            self._drop_lone_spikes(change=(mean - self.constant) ** 2 + var)
        share, shift = count / (self.count + count), mean - self.mean
        var = (1 - share) * self.var + share * var + share * (1 - share) * shift**2
        if self.count and np.count_nonzero(wild := var > _GROWTH * self.var):
            was_constant = wild & (self.var <= _NO_VARIANCE)  # and so has no scale to keep
            self.lone, self.constant = self.lone | was_constant, np.where(was_constant, self.mean, self.constant)
            wild &= ~was_constant
            self._leave_out(wild * (var - _GROWTH * self.var) * (self.count + count), count)
            var = np.where(wild, _GROWTH * self.var, var)
            shift = np.where(wild, np.clip(shift, -unit(var), unit(var)), shift)
        mean = self.mean + share * shift
        var = var * (var > (_ROUNDING * mean) ** 2)
        vars(self).update(count=self.count + count, mean=mean, var=var)  # faster than a module's =

    def _drop_lone_spikes(self, change: np.ndarray) -> None:
        """A constant's first change sets its scale. The second change shows whether the first was wild."""
        spike = self.lone & (change > 0) & (change * _WILD**2 < self.var)
        self.lone = self.lone & (change == 0)
        if spike.any():
            self._leave_out(spike * self.var * self.count, new_rows=0)
            self.mean = np.where(spike, self.constant, self.mean)
            self.var = np.where(spike, change / self.count, self.var)

    def _leave_out(self, squares: np.ndarray, new_rows: int) -> None:
        self.excess = self.excess * (self.count < self.excess_until) + squares
        self.excess_until = self.count + new_rows + self.patience

    def forget(self) -> None:
        self.count, self.mean, self.early = 0, np.zeros_like(self.mean), np.zeros(0)

    @property
    def full_var(self) -> np.ndarray:
        """The variance with the recent wild values in it."""
        return self.var + self.excess / self.count if 0 < self.count < self.excess_until else self.var

    @property
    def std(self) -> np.ndarray:
        """Infinite before any data, so that a value in unknown units is normalised to 0."""
        return unit(self.var) if self.count else np.full_like(self.var, np.inf)

    def normalize(self, values: np.ndarray, clip: float = 10.0) -> np.ndarray:
        scaled = (values - self.mean) / self.std
        return np.minimum(np.maximum(scaled, -clip), clip).astype(np.float32)  # `clip` takes thrice as long

    def normalize_tensor(self, values: Tensor, clip: float = 10.0) -> Tensor:
        return ((values.double() - torch.tensor(self.mean)) / torch.tensor(self.std)).clip(-clip, clip).float()


class RewardScaler(_OnHost):
    """The scales of an on-policy script's rewards and advantages. A wild one counts in full for five rollouts."""

    SAVED = ("returns", "rollouts", "advantage_var", "recent_vars")

    def __init__(self, num_envs: int, gamma: float, clip: float | None = None) -> None:
        super().__init__()
        self.gamma, self.clip, self.stats, self.returns = gamma, clip, RunningStats(), np.zeros(num_envs)
        self.rollouts, self.advantage_var = 0, 0.0
        self.recent_vars: list[float] = []  # of the last five rollouts' advantages

    def forward(self, rewards: np.ndarray, done: np.ndarray) -> np.ndarray:
        """A rollout's rewards, (steps, envs), over the standard deviation of the running discounted return."""
        returns = np.empty_like(rewards)
        for step in range(len(rewards)):
            returns[step] = self.gamma * self.returns + rewards[step]
            self.returns[:] = returns[step] * ~done[step]
        self.stats.patience = 5 * returns.size
        self.stats.update(returns.ravel())
        scaled = rewards / unit(self.stats.full_var)
        return scaled.clip(-self.clip, self.clip) if self.clip else scaled

    def standardize(self, advantages: Tensor) -> Tensor:
        """A rollout's advantages, centred, over the standard deviation of about the last 20 rollouts'.

        A batch's own would shrink exactly the batches that hold a rare large loss, and the policy would risk it.
        """
        self.rollouts += 1
        memory = min(self.rollouts, 20)
        self.recent_vars = [*self.recent_vars[-4:], advantages.var().item()]
        var = self.advantage_var + (self.recent_vars[-1] - self.advantage_var) / memory
        usual = self.advantage_var or _tamed((advantages - advantages.median()).flatten().numpy(force=True)).var()
        self.advantage_var = min(var, _GROWTH * float(usual) or var)
        full_var = max(self.advantage_var, sum(self.recent_vars) / memory)
        return (advantages - advantages.mean()) / float(unit(full_var))


class _Moments(RunningStats):
    """Of rows less an origin."""

    SAVED = (*RunningStats.SAVED, "origin", "readings", "published_count", "published_var")
    patience = 2 * 1000  # each reward counts as two rows

    def __init__(self, width: int) -> None:
        super().__init__((width,))
        self.origin: Any = None
        self.readings = np.zeros((0, 2, width))  # the first observations, each with the next, raw
        self.published_count, self.published_var = 0, np.zeros(width)  # what the tensors stand for

    def moved_origin(self, pairs: np.ndarray) -> bool:
        """If three or more readings are so far from the origin that float32 blurs them, one of them replaces it."""
        self.readings = np.concatenate([self.readings, pairs[:_EARLY]])
        others = np.where(self.readings[:, 1] == self.origin, np.nan, self.readings[:, 1])
        low, high = np.fmin.reduce(others), np.fmax.reduce(others)
        wild = (np.isfinite(others).sum(0) >= 3) & (low < high) & (high - low < np.abs(low - self.origin) / _WILD**2)
        if wild.any():
            super().forget()
            self.origin, self.published_count = np.where(wild, low, self.origin), 0
        return bool(wild.any())

    def forget(self) -> None:
        super().forget()
        self.origin, self.readings, self.published_count = None, self.readings[:0], 0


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
        self.moments: Any = _Moments(width) if enabled else None  # on the host and in float64

    @property
    def origin(self) -> Any:
        origin = self.moments.origin if self.enabled else None
        return 0.0 if origin is None else origin

    def shift(self, rows: np.ndarray) -> np.ndarray:
        """Raw rows as float32, less the first reading that was not wild: a large offset would take all the digits."""
        if self.enabled and self.moments.origin is None:
            self.moments.origin = np.where(_tamed(rows - _median(rows))[0], rows[0], _median(rows))
        return (rows - self.origin).astype(np.float32)

    def replace_wild_origin(self, obs: np.ndarray, next_obs: np.ndarray, stored: Callable[[], Sequence]) -> None:
        """If these raw rows show that the origin was wild, move it, and shift the `stored` obs and next_obs anew."""
        if not self.enabled or self.moments.count >= _EARLY:
            return
        self.shift(obs)  # the first call chooses the origin
        old_origin, earlier = self.origin, self.moments.readings
        if self.moments.moved_origin(np.stack([obs, next_obs], axis=1)) and len(stored()[0]):
            for column, raw in zip(stored(), earlier.swapaxes(0, 1), strict=True):
                held = column.numpy(force=True)
                same_rows = np.array_equal(held, (raw - old_origin).astype(np.float32))  # then `raw` has their digits
                column.copy_(torch.from_numpy(self.shift(raw if same_rows else held + old_origin)))
            self.track(stored()[0].numpy(force=True))

    def unshift(self, rows: np.ndarray) -> np.ndarray:
        return rows + self.origin

    def normalize_tensor(self, raw: Tensor) -> Tensor:
        """`shift` and then `forward`, in tensors alone."""
        return self((raw.double() - torch.tensor(self.origin)).float())

    def update(self, rows: Tensor | np.ndarray, layers: Sequence[torch.nn.Module] = ()) -> None:
        """`layers` put out values on this scale. They are rescaled, or a growing scale would inflate the values."""
        self.track(rows.detach().cpu().numpy() if isinstance(rows, Tensor) else rows, layers, lag=0)

    def track(self, rows: np.ndarray, layers: Sequence[torch.nn.Module] = (), lag: float = 0.01) -> None:
        """A cheaper `update`: the tensors follow once new rows are `lag` of all, or have widened them by a tenth."""
        moments = self.moments
        if not moments:
            return
        rows = rows.reshape(len(rows), -1)
        moments.update(rows if self.centred else np.concatenate([rows, -rows]))  # whose variance is the mean square
        var = moments.var if self.centred else moments.full_var + moments.mean**2
        if moments.published_count <= (1 - lag) * moments.count or np.count_nonzero(var > 1.21 * moments.published_var):
            var = var * (var > (_ROUNDING * self.origin) ** 2)
            self._rescale(layers, var)
            self.count.fill_(moments.count)
            self.mean.copy_(torch.tensor(moments.mean * self.centred).float())
            self.spread.copy_(torch.tensor(unit(var)).float())
            moments.published_count, moments.published_var = moments.count, var

    @torch.no_grad()
    def _rescale(self, layers: Sequence[torch.nn.Module], var: np.ndarray) -> None:
        """Keep the layers' values the same in raw units; but not those of a wild reward that is being forgotten."""
        if not all(isinstance(layer, torch.nn.Linear) for layer in layers):
            raise TypeError("only nn.Linear layers can follow the scale: name the last layer of each critic")
        squares = self.moments.published_count * self.moments.published_var
        if _NO_VARIANCE < squares.min() < 2 * self.moments.count * var.min():
            for weights in (weights for layer in layers for weights in layer.parameters()):
                weights.mul_(self.spread / torch.tensor(unit(var)).to(self.spread))

    def forget(self) -> None:
        if self.moments:
            self.moments.forget()

    def forward(self, rows: Tensor) -> Tensor:
        if self.enabled and self.centred:
            return ((rows - self.mean) / self.spread).clamp(-10, 10).where(self.count > 0, 0)
        # No value is over √count times the root mean square, but for a wild one that has been forgotten.
        bound = self.count.sqrt().where(self.count > 0, torch.inf)
        return (rows / self.spread).clamp(-bound, bound)


def observation_statistics(agent: Any) -> RunningStats | RunningUnits | None:
    """The part of an agent that has seen observations, whatever its name."""
    for part in agent.modules():
        stats = part.moments if isinstance(part, RunningUnits) and part.centred else part
        if isinstance(stats, RunningStats) and stats.count and stats.mean.shape == agent.sizes.obs_shape:
            return part
    return None

"""Is my change better? Each experiment against a baseline, with bootstrap intervals that hold for a few seeds.

Over tasks: the interquartile mean and the probability of improvement of Agarwal et al., Deep Reinforcement Learning at
the Edge of the Statistical Precipice (arXiv 2108.13264).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Pair = tuple[np.ndarray, np.ndarray]  # one task's scores, (…, seeds): an experiment's, and the baseline's
Statistic = Callable[[list[Pair]], np.ndarray]
FEWEST_SEEDS = 3
_REPLICATES = 10_000


class Estimate(NamedTuple):
    value: float
    low: float  # of the 95% interval
    high: float

    def sign(self, level: float = 0) -> int:
        """1 if the whole interval is above `level`, −1 if it is below, and otherwise 0."""
        return (self.low > level) - (self.high < level)

    def verdict(self, level: float = 0) -> str:
        return {1: "**better**", -1: "**worse**", 0: "no significant difference"}[self.sign(level)]


def mean_difference(pairs: list[Pair]) -> np.ndarray:
    return np.mean([ours.mean(-1) - theirs.mean(-1) for ours, theirs in pairs], axis=0)


def interquartile_mean(tasks: list[np.ndarray]) -> np.ndarray:
    """The mean of all runs but the best and the worst quarter, in whole runs. Each task weighs the same."""
    scores = np.concatenate(tasks, axis=-1)
    order = scores.argsort(-1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1] / len(tasks)) for task in tasks])[order]
    upper = weights.cumsum(-1)
    cut = scores.shape[-1] // 4 / scores.shape[-1]
    inside = upper.clip(cut, 1 - cut) - (upper - weights).clip(cut, 1 - cut)
    return (inside * np.take_along_axis(scores, order, -1)).sum(-1) / (1 - 2 * cut)


def iqm_difference(pairs: list[Pair]) -> np.ndarray:
    return interquartile_mean([ours for ours, _ in pairs]) - interquartile_mean([theirs for _, theirs in pairs])


def probability_of_improvement(pairs: list[Pair]) -> np.ndarray:
    """That a run of the experiment beats one of the baseline, on a task drawn at random. A tie counts half."""
    signs = [np.sign(ours[..., :, None] - theirs[..., None, :]).mean((-2, -1)) for ours, theirs in pairs]
    return (1 + np.mean(signs, axis=0)) / 2


def normalized(pair: Pair) -> Pair:
    """From 0 for the task's worst run to 1 for its best, so that tasks can be pooled."""
    both = np.concatenate(pair)
    ours, theirs = ((scores - both.min()) / (np.ptp(both) or 1) for scores in pair)
    return ours, theirs


def estimate(statistic: Statistic, pairs: list[Pair], replicates: int = _REPLICATES) -> Estimate:
    """A bootstrap that draws each task's and experiment's seeds anew, widened as Student's t widens the normal.

    The plain bootstrap takes the variance of a few seeds for the true one, and its 95% is then nearer to 85%.
    """
    generator = np.random.default_rng(0)
    groups = [scores for pair in pairs for scores in pair]
    variances = np.array([scores.var(ddof=1) / len(scores) for scores in groups])
    variances = variances / (variances.max() or 1) + 1e-30
    degrees = variances.sum() ** 2 / (variances**2 / [len(scores) - 1 for scores in groups]).sum()  # Welch's
    doubt = np.sqrt(degrees / generator.chisquare(degrees, (replicates, 1)))

    def redraw(scores: np.ndarray) -> np.ndarray:
        drawn = generator.choice(scores, (replicates, len(scores)))
        widening = doubt * np.sqrt(len(scores) / (len(scores) - 1))
        return drawn + (widening - 1) * (drawn.mean(1, keepdims=True) - scores.mean())

    low, high = np.quantile(statistic([(redraw(ours), redraw(theirs)) for ours, theirs in pairs]), [0.025, 0.975])
    return Estimate(float(statistic(pairs)), float(low), float(high))

"""What must hold for any input. Hypothesis picks the sizes and a seed, and always the same ones."""

from pathlib import Path

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ddpg_replay
import ga_eps
import ppo_kl
import ppo_kwng
import td3_uncertainty
import trpo
from common import harness
from common.gae import gae
from common.harness import Sizes
from common.logger import Logger
from common.stats import RunningStats

quick = settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
small, seeds, fractions = st.integers(1, 6), st.integers(0, 2**31), st.floats(0, 1)


def normal(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@quick
@given(small, small, fractions, fractions, seeds)
def test_gae_is_the_sum_of_its_definition(steps, envs, gamma, lam, seed):
    rewards, values, next_values, chance = normal(seed, 4, steps, envs)
    terminated, done = chance > 1, chance > 0.3
    expected = torch.zeros_like(rewards)
    for start, env in np.ndindex(steps, envs):
        for t in range(start, steps):
            following = 0 if terminated[t, env] else gamma * next_values[t, env]
            expected[start, env] += (gamma * lam) ** (t - start) * (rewards[t, env] + following - values[t, env])
            if done[t, env]:
                break
    torch.testing.assert_close(gae(rewards, values, next_values, terminated, done, gamma, lam), expected)


@quick
@given(st.lists(small, min_size=1, max_size=5), st.floats(-1e4, 1e4), seeds)
def test_running_statistics_ignore_how_the_data_is_cut(sizes, offset, seed):
    """After a first batch that has set the scale, so that no row is an outlier."""
    data, stats = offset + normal(seed, 30 + sum(sizes), 2), RunningStats((2,))
    for part in data.split([30, *sizes]):
        stats.update(part.numpy())
    np.testing.assert_allclose([stats.mean, stats.var], [data.mean(0), data.var(0, correction=0)], atol=1e-8)


@quick
@given(small, small, st.floats(1e-3, 1e3), seeds)
def test_the_natural_gradient_is_downhill_and_never_longer_than_g_over_epsilon(basis, weights, damping, seed):
    whitened, g = normal(seed, basis, weights), normal(seed + 1, weights)
    direction, solved = ppo_kwng.damped_solve(ppo_kwng.Metric(whitened, 1, whitened @ whitened.T, True), g, damping)
    assert solved and direction @ g > 0 and direction.norm() <= g.norm() / damping * (1 + 1e-9)
    torch.testing.assert_close(whitened.T @ (whitened @ direction) + damping * direction, g)


@quick
@given(st.booleans(), small, seeds)
def test_a_divergence_is_positive_but_for_equal_policies(discrete, width, seed):
    distribution, (old, new) = ppo_kl.Gaussian, normal(seed, 2, 5, 2 * width + 2)
    if discrete:
        distribution = ppo_kl.Categorical(Sizes((1,), 2 * width + 2, True, choices=(2 * width, 2)))
        old, new = distribution(old, None), distribution(new, None)
    assert (distribution.kl(old, new) > 0).all() and distribution.kl(old, old).abs().max() < 1e-12


@quick
@given(small, seeds)
def test_conjugate_gradient_needs_as_many_iterations_as_dimensions(size, seed):
    root, b = normal(seed, size, size), normal(seed + 1, size)
    matrix = root @ root.T + torch.eye(size)
    torch.testing.assert_close(matrix @ trpo.conjugate_gradient(lambda v: matrix @ v, b, size)[0], b)


@quick
@given(small, seeds)
def test_any_partial_correlations_give_a_covariance_with_the_stated_determinant(n, seed):
    beta, alpha = 0.99 * normal(seed, 1, n * (n - 1) // 2).tanh(), normal(seed + 1, 1, n)
    factor = ddpg_replay.reparameterize(torch.zeros(1, n), alpha, beta, torch.eye(n).double()).T
    torch.testing.assert_close((factor @ factor.T).diagonal(), alpha[0].exp())
    torch.testing.assert_close(2 * factor.diagonal().log().sum(), ddpg_replay.log_det(alpha, beta)[0])


@quick
@given(small, st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_a_buffer_holds_its_latest_rows(capacity, additions):
    buffer = td3_uncertainty.ReplayBuffer(capacity, {"r": 1}, torch.device("cpu"))
    for part in torch.arange(sum(additions)).split(additions):
        buffer.add({"r": part.numpy()})
    assert sorted(buffer.rows[: len(buffer), 0].tolist()) == list(range(sum(additions)))[-capacity:]


@quick
@given(*[st.lists(st.integers(-2, 2), min_size=2, max_size=5)] * 2, st.integers(0, 1))
def test_nobody_who_is_dropped_beats_a_survivor_but_the_champion(parents, children, champion):
    survivors, fitness = ga_eps.select(np.array(parents), np.array(children), champion), parents + children
    assert survivors[0] == champion and len(set(survivors)) == len(parents)
    dropped = [value for place, value in enumerate(fitness) if place not in survivors]
    assert max(dropped) <= min(fitness[place] for place in survivors[1:])


@quick
@given(
    arrays(
        np.float32, st.tuples(small, st.just(5)), elements=st.floats(allow_nan=False, allow_infinity=False, width=32)
    )
)
def test_any_finite_transitions_come_back_from_the_log_to_the_bit(rows):
    count = len(rows)
    columns = {"o": rows[:, :2], "a": np.zeros((count, 1), np.float32), "r": rows[:, 2], "o2": rows[:, 3:]}
    logger = Logger(Path(), 0, {})
    logger.rows("log.txt", columns | {"d": np.zeros(count, bool)})
    logger.close()
    widths, sizes = {"o": 2, "a": 1, "r": 1, "o2": 2, "d": 1}, harness.Sizes((2,), 1, low=(-1,), high=(1,))
    (block,) = harness.read_experiences("log.txt", widths, sizes, "Env-v0")
    assert np.hstack([block["o"], block["r"], block["o2"]]).tobytes() == rows.tobytes()

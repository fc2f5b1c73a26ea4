"""The lessons' experiments run, and show what the course says of them where a few seconds are enough."""

import genetic_operators
import gradient_variance
import numpy as np
import pytest
import sparse_goal
import step_limits
import step_quality
import valley
import wasserstein_penalty
from helpers import train


def test_the_penalty_shortens_an_update_and_shared_noise_gives_the_dual_the_exact_gradient(monkeypatch, capsys):
    monkeypatch.setattr(wasserstein_penalty.ARGS, "num_steps", 8)
    wasserstein_penalty.main(seeds=(11,))
    rows = {
        name: cells for name, *cells in (line.strip("| ").split(" | ") for line in capsys.readouterr().out.split("\n"))
    }
    assert float(rows["0"][0]) > 3 * float(rows["10"][0])
    assert float(rows["Shared"][0]) > 0.99 and float(rows["Shared"][2]) == 0 < float(rows["Independent"][2])


def test_a_trust_region_holds_the_divergence_that_nothing_else_would():
    free, held = (step_limits.largest_kl_and_return(limit, 11, 2048)[0] for limit in ("None", "Trust region"))
    assert held <= 0.01 and free > 0.1


def test_on_its_own_rollout_the_natural_gradient_gains_more():
    folder = train("ppo_kwng", "run", num_steps=64, total_timesteps=256, kwng_basis=16, episodes=0)
    gains = step_quality.relative_gains(folder, own=3, fresh=2)
    assert 1 < gains[1][0] < gains[0.01][0]


def test_crossover_helps_less_on_a_rotated_bowl():
    def median_loss(way, rotated):
        return np.median([genetic_operators.final_loss(way, rotated, seed, 30) for seed in (11, 12, 13)])

    along, rotated = (median_loss("gene", rotated) / median_loss("none", rotated) for rotated in (False, True))
    assert along < 0.7 and along < rotated


def test_the_searches_for_a_goal_report_what_their_runs_did():
    assert sparse_goal.explored("Gaussian noise and the RND bonus", 11, steps=204)[0] == "never"
    assert genetic_operators.first_success(1.0, 11, steps=3000) < 3000


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_the_learned_covariance_finds_the_valley(sign):
    correlation, reward, at_random = valley.learned(sign, 11)
    assert -sign * correlation > 0.9 and reward > at_random / 10


def test_a_baseline_and_then_gae_lower_the_variance_of_the_gradient():
    plain, baseline, gae, _ = (variance for variance, _ in gradient_variance.variances_and_means(11, 8).values())
    assert plain > 1.5 * baseline > 1.5 * gae

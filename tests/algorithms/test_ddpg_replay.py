import numpy as np
import pytest
import torch
from helpers import final_return, saved, table, train
from torch.distributions import MultivariateNormal, TanhTransform, TransformedDistribution

import ddpg_replay as ddpg
from common.harness.envs.spaces import Sizes

NAME = "ddpg_replay"


def random_beta(n, limit=0.99, rows=50):
    return limit * (2 * torch.rand(rows, n * (n - 1) // 2, dtype=torch.float64) - 1)


@pytest.mark.parametrize("n", range(1, 18))
def test_c_has_unit_rows_and_a_positive_diagonal(n):
    beta = random_beta(n)
    c = ddpg.correlation_factor(torch.cat([beta, 0.99 * beta.sign()]).float(), n)
    torch.testing.assert_close(c.norm(dim=2), torch.ones(100, n))
    assert (c.diagonal(dim1=1, dim2=2) > 0).all() and torch.equal(c, c.tril())


def test_beta_is_the_partial_correlations_in_order():
    c = ddpg.correlation_factor(torch.tensor([[0.1, 0.2, 0.3, 0.4, 0.5, 0.6]]), 4)[0]
    r = c @ c.T
    assert r[0, 1:].tolist() == pytest.approx([0.1, 0.2, 0.3])
    precision = r.inverse()
    assert -precision[2, 3] / (precision[2, 2] * precision[3, 3]).sqrt() == pytest.approx(0.6, abs=1e-5)
    assert (r[1, 3] - 0.1 * 0.3) / np.sqrt(0.99 * 0.91) == pytest.approx(0.5, abs=1e-5)


def covariance(alpha, beta):
    factor = (alpha / 2).exp()[..., None] * ddpg.correlation_factor(beta, alpha.shape[1])
    return factor @ factor.mT


def test_samples_have_covariance_sigma():
    mu, alpha, beta = torch.randn(1, 3), -torch.rand(1, 3), random_beta(3, rows=1).float()
    z = ddpg.reparameterize(mu, alpha, beta, torch.randn(200_000, 3))
    torch.testing.assert_close(z.T.cov(), covariance(alpha, beta)[0], atol=0.01, rtol=0)
    torch.testing.assert_close((z.mean(0), z.var(0)), (mu[0], alpha[0].exp()), atol=0.01, rtol=0)


@pytest.mark.parametrize("n", [1, 2, 6, 17])
def test_log_det_against_slogdet(n):
    alpha, beta = -8 * torch.rand(50, n, dtype=torch.float64), random_beta(n, 0.5)
    torch.testing.assert_close(ddpg.log_det(alpha, beta), torch.linalg.slogdet(covariance(alpha, beta))[1])


@pytest.mark.parametrize("critic_input", ["action", "distribution"])
def test_gradients_are_finite_when_the_heads_saturate(critic_input):
    args = ddpg.Args(hidden_size=8, critic_input=critic_input)
    agent, obs = ddpg.Agent(Sizes((3,), 17, low=(-1,) * 17, high=(1,) * 17), args), 1e4 * torch.randn(20, 3)
    assert agent.actor(obs)[:, 34:].abs().median().item() == pytest.approx(0.99)
    ddpg.actor_loss(agent, obs, torch.randn(20, 17), args).backward()
    assert all(weight.grad.isfinite().all() for weight in agent.actor.parameters())


def test_the_bonus_is_the_entropy_of_the_squashed_action():
    args = ddpg.Args(hidden_size=8, entropy_coef=1.0)
    agent = ddpg.Agent(Sizes((3,), 3, low=(-1,) * 3, high=(1,) * 3), args).double()
    obs, noise = torch.randn(20, 3).double(), torch.randn(20, 3).double()
    agent.actor.network[4].bias.data[3:6] = -0.3  # narrower than the ceiling on the bonus
    values, heads = agent.own_value(obs, noise)
    mu, alpha, beta = heads.split(3, dim=1)
    squashed = TransformedDistribution(MultivariateNormal(mu, covariance(alpha, beta)), [TanhTransform()])
    # −log p(a), less the part that depends on the noise alone
    entropy = -squashed.log_prob(agent.sample(heads, noise)) - 0.5 * (noise.square() + np.log(2 * np.pi)).sum(1)
    torch.testing.assert_close(ddpg.actor_loss(agent, obs, noise, args), -values.mean() - entropy.mean())


def test_the_target_worked_out():
    class Target:
        own_value = staticmethod(lambda obs, noise: (10 * obs, None))

    rewards, next_obs, terminated = torch.tensor([[1.0, 2], [3, 4], [0, 1]])[..., None]
    batch = ddpg.Batch(*[None] * 5, rewards, next_obs, terminated)
    assert ddpg.td_target(Target, batch, None, ddpg.Args(gamma=0.5, reward_scale=3)).flatten().tolist() == [18, 6]


def test_progress_is_zero_when_frozen_and_known_under_drift():
    network, inputs = ddpg.mlp(3, 2, 4), torch.randn(5, 3)
    progress = ddpg.Progress(network, 10)
    assert all(abs(value) < 1e-6 for value in ddpg.learning_progress(progress(network, inputs)).values())
    for _ in range(12):
        network[-1].bias.data += torch.tensor([0.3, 0.4])  # 0.5 a snapshot
        progress.take_snapshot(network)
    torch.testing.assert_close(progress(network, inputs)[-1], network(inputs))
    measures = {key: value.item() for key, value in ddpg.learning_progress(progress(network, inputs)).items()}
    # k equally spaced points have variance (k² − 1)/12 times the spacing squared.
    expected = dict(VarAll=0.25 * 99 / 12, VarFirstHalf=0.5, VarSecondHalf=0.5, VarChange=0, L2LP=2.5)
    assert measures == pytest.approx(expected, abs=1e-4)


def test_the_logs_have_their_columns():
    log = table(train(NAME, "run") / "experiences_log.txt")
    assert " ".join(log) == (
        "Epoch Step o_0 o_1 o_2 a_0 a_1 a_mu_0 a_mu_1 a_alpha_0 a_alpha_1 a_beta_0 "
        "r o2_0 o2_1 o2_2 d Time truncated env"
    )
    assert np.isnan(log["a_mu_0"][:16]).all() and np.isfinite(log["a_mu_0"][16:]).all()
    for name in ("actor", "critic"):
        progress = table(f"run/{name}_lp_log.txt")
        assert " ".join(progress) == "VarAll VarFirstHalf VarSecondHalf VarChange Step L2LP Time"
        assert progress["L2LP"][0] == 0 < progress["L2LP"][-1] < np.inf


def test_in_distribution_mode_warm_up_actions_come_from_the_stored_heads():
    flags = dict(
        critic_input="distribution",
        num_envs=50,
        total_timesteps=1000,
        learning_starts=996,
        eval_every=0,
        checkpoint_every=0,
    )
    log = table(train(NAME, "run", **flags) / "experiences_log.txt")
    standardised = (np.arctanh((log["a_1"] - 15) / 5) - log["a_mu_1"]) / np.exp(log["a_alpha_1"] / 2)
    assert (standardised.mean(), standardised.std()) == pytest.approx((0, 1), abs=0.1)


LEARN = dict(env_id="toy_envs:Aim-v0", total_timesteps=800, learning_starts=200, hidden_size=32, batch_size=64)
LEARN |= dict(buffer_size=999, gamma=0.5, updates_per_step=0.5, learning_rate=5e-3, eval_every=0, checkpoint_every=0)


@pytest.mark.parametrize("flags", [dict(critic_input="distribution"), dict(exploration="gaussian")], ids=str)
def test_it_learns(flags):
    assert final_return(train(NAME, "run", **LEARN | flags)) > 3.4


def test_the_entropy_bonus_holds_alpha_up_to_its_ceiling():
    def alpha(coef):
        rows = saved(train(NAME, f"run{coef}", entropy_coef=coef, **LEARN))["state"]["buffer"]["rows"]
        return rows[-50:, 3].mean()

    assert alpha(0.0) < -5 < -3.5 < alpha(0.5) < -2


def test_the_variance_change_is_newer_minus_older():
    outputs = torch.tensor([0.0, 2, 0, 6]).view(4, 1, 1)
    assert ddpg.learning_progress(outputs)["VarChange"] == 9 - 1


def test_plain_ddpg_keeps_no_heads_that_it_does_not_use():
    state = saved(train(NAME, "run", {"act": 100}, exploration="gaussian"))["state"]
    assert (
        state["buffer"]["rows"].shape[1] == 3 + 100 + 1 + 3 + 1 and len(state["agent"]["actor.network.4.bias"]) == 100
    )
    assert len(table("run/experiences_log.txt")) == 108 + 5
    train(NAME, "again", {"act": 100}, exploration="gaussian", prefill="run/experiences_log.txt")


def test_the_exploration_lasts_and_has_the_heads_that_are_stored():
    args, obs = ddpg.Args(hidden_size=8, noise_correlation=0.7), torch.randn(1, 3).expand(50_000, -1)
    agent, noise = (
        ddpg.Agent(Sizes((3,), 2, low=(-1, -1), high=(1, 1)), args),
        ddpg.OrnsteinUhlenbeck(50_000, 2),
    )
    agent.actor.network[4].bias.data[4] = 1  # β
    steps = []
    for _ in range(3):
        steps.append(ddpg.explore(agent, noise.value, obs))
        noise.advance(0.7, np.zeros(len(obs), bool))
    _, earlier, later = steps
    torch.testing.assert_close(later["a"].atanh().mean(0), later["a_mu"][0], atol=5e-3, rtol=0)
    expected = np.kron([[1, 0.7], [0.7, 1]], covariance(later["a_alpha"][:1], later["a_beta"][:1])[0])
    both = torch.cat([earlier["a"], later["a"]], 1).atanh()
    np.testing.assert_allclose(both.T.cov(), expected, atol=3e-4, rtol=0.03)

import copy

import pytest
import torch
from helpers import final_return, saved, scalars, train
from torch import distributions
from torch.nn.utils import parameters_to_vector

import trpo
from common.harness.envs.spaces import Sizes


def reference(policy, discrete):
    if discrete:
        return distributions.Independent(distributions.Categorical(logits=policy[:, None]), 1)
    mean, log_std = policy.chunk(2, -1)
    return distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)


def problem(discrete=False):
    agent, obs = (
        trpo.Agent(Sizes((3,), 2, discrete, choices=(2,) * discrete), trpo.Args(hidden_size=4)),
        torch.randn(32, 3),
    )
    with torch.no_grad():
        policy, values = agent(obs)
    batch = trpo.Batch(obs, obs[:, :0], agent.distribution.sample(policy), policy, values, *torch.randn(2, 32))
    return agent, parameters_to_vector(agent.actor.parameters()).detach(), batch


@pytest.mark.parametrize("discrete", [False, True])
def test_the_fisher_product_and_the_step_against_the_explicit_hessian(discrete):
    agent, theta, batch = problem(discrete)

    def kl(weights):
        policies = (reference(policy, discrete) for policy in (batch.old_policy, agent.policy_with(weights, batch.obs)))
        return distributions.kl_divergence(*policies).mean()

    fisher, v = torch.autograd.functional.hessian(kl, theta) + 0.1 * torch.eye(len(theta)), torch.randn_like(theta)
    product = trpo.fisher_product(trpo.surrogate_and_kl(theta.requires_grad_(), agent, batch)[1], theta, 0.1)
    torch.testing.assert_close(product(v), fisher @ v)
    step, g, _ = trpo.natural_step(theta, agent, batch, trpo.Args(cg_iterations=30, cg_damping=0.1, max_kl=0.02))
    x = torch.linalg.solve(fisher, g)
    torch.testing.assert_close(step, (0.04 / (x @ fisher @ x)).sqrt() * x, atol=1e-4, rtol=0)


@pytest.mark.parametrize("iterations", [6, 100])
def test_conjugate_gradient_is_the_dense_solve(iterations):
    root, b = torch.randn(6, 6, dtype=torch.float64), torch.randn(6, dtype=torch.float64)
    matrix = root @ root.T + torch.eye(6)
    x, residual = trpo.conjugate_gradient(lambda v: matrix @ v, b, iterations)
    torch.testing.assert_close(x, torch.linalg.solve(matrix, b))
    assert residual < 1e-8


def test_the_line_search_refuses_too_much_kl_no_gain_and_nan():
    args, theta, step = (
        trpo.Args(max_kl=0.1, backtrack_factor=0.5, line_search_steps=4),
        torch.zeros(()),
        torch.ones(()),
    )
    assert trpo.line_search(lambda x: (x, x**2), theta, step, args) == (0.25, 2)
    assert trpo.line_search(lambda x: (torch.where(x > 0.2, torch.inf, x), 0 * x), theta, step, args) == (0.125, 3)
    assert trpo.line_search(lambda x: (-x, 0 * x), theta, step, args) == (0, 4)
    assert trpo.line_search(lambda x: (x, torch.nan * x), theta, step, args) == (0, 4)


@pytest.mark.parametrize("cause", ["zero advantages", "failed search"])
def test_without_a_step_the_weights_stay_bit_identical(cause):
    agent, theta, batch = problem()
    args = trpo.Args(max_kl=1e6, line_search_steps=2) if cause == "failed search" else trpo.Args()
    metrics = trpo.update_actor(
        agent, batch if cause == "failed search" else batch._replace(norm_advantages=torch.zeros(32)), args
    )
    assert metrics["trpo/rejected"] and metrics["losses/kl"] == 0
    assert torch.equal(parameters_to_vector(agent.actor.parameters()), theta)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v4"])
def test_every_step_of_a_real_run_keeps_the_bound(env_id, monkeypatch):
    update_actor, divergences = trpo.update_actor, []

    def checked(agent, batch, args):
        before, metrics = copy.deepcopy(agent.actor), update_actor(agent, batch, args)
        policies = (
            reference(agent.as_policy(actor(batch.obs), None).double(), agent.sizes.discrete)
            for actor in (before, agent.actor)
        )
        divergences.append(distributions.kl_divergence(*policies).mean().item())
        return metrics

    monkeypatch.setattr(trpo, "update_actor", checked)
    flags = dict(
        num_steps=32, total_timesteps=1600, cg_damping=1e-3, cg_iterations=10, eval_every=0, checkpoint_every=0
    )
    logged = scalars(train("trpo", "run", env_id=env_id, **flags))
    assert len(divergences) == 25 and 0.008 < max(divergences) <= 0.01 + 1e-7
    assert max(value for _, value in logged["trpo/backtracks"]) > 0  # so the bound had something to refuse
    assert [value for _, value in logged["losses/kl"]] == pytest.approx(divergences, abs=1e-6)


def test_l2_shrinks_the_critic():
    def norm(l2):
        weights = saved(train("trpo", f"run{l2}", critic_l2=l2, learning_rate=0.03))["state"]["agent"]
        return weights["critic.2.weight"].norm()

    assert norm(10.0) < 0.6 * norm(0.0)


def test_only_finished_episodes_count_in_the_batchs_returns():
    logged = scalars(train("trpo", "run", {"reward": 1}, total_timesteps=16))
    assert [logged[f"batch/{name}_return"] for name in ("min", "total")] == [[(16, 5)], [(16, 10)]]


def test_it_learns_discrete_actions():
    flags = dict(env_id="toy_envs:Aim-v0", total_timesteps=2560, num_envs=8, num_steps=16, gamma=0.5, eval_every=0)
    assert final_return(train("trpo", "run", {"discrete": True}, **flags)) > 3.4

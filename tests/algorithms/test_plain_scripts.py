"""The two plain scripts are the big ones' plain modes, and docs/modifying.md's diffs make what it says of them."""

from types import SimpleNamespace

import numpy as np
import plain_ppo
import plain_td3
import pytest
import torch
from helpers import (
    Crash,
    assert_same_run,
    at_step,
    crash,
    module_of,
    saved,
    scalars,
    spy,
    tiny,
    train,
)
from recipes import source_of
from torch import distributions
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import ppo_kl
import td3_uncertainty as td3
from common.harness import Sizes

SIZES, CPU = Sizes((3,), 2, low=(-1, -1), high=(1, 1)), torch.device("cpu")


def recipe(name):
    return module_of(source_of(name))


def flat(*modules):
    return torch.cat([parameters_to_vector(module.parameters()) for module in modules]).detach()


def test_a_run_of_plain_ppo_is_ppo_kls_without_the_penalty():
    flags = dict(update_epochs=3, learning_rate=0.03, clip_coef=0.1, vf_coef=0.7, ent_coef=0.03, gamma=0.8)
    ours = plain_ppo.load_agent(train("plain_ppo", "plain", {"end": "truncated"}, **flags))
    theirs = ppo_kl.load_agent(train("ppo_kl", "big", {"end": "truncated"}, kl_penalty=False, **flags))
    assert (ours.log_std + 0.5).abs().max() > 0.01
    weights = torch.cat([flat(ours.actor), ours.log_std.detach(), flat(ours.critic)])
    torch.testing.assert_close(weights, flat(theirs), atol=1e-4, rtol=0)
    assert "losses/approx_kl" in scalars("plain")


@pytest.mark.parametrize("actors_turn", [False, True])
def test_an_update_of_plain_td3_is_td3_uncertaintys_plain_mode(actors_turn, monkeypatch):
    monkeypatch.setattr(td3.ReplayBuffer, "sample", lambda buffer, count: buffer.gather(torch.randint(9, (count,))))
    flags = dict(hidden_size=5, batch_size=24, gamma=0.8, tau=0.15, policy_noise=0.6, noise_clip=0.7)
    big_args = td3.Args(uncertainty=False, norm_obs=False, norm_reward=False, **flags)
    columns = dict(o=torch.randn(9, 3), a=torch.rand(9, 2), r=torch.randn(9, 1), o2=torch.randn(9, 3))
    columns = {name: column.numpy() for name, column in (columns | {"d": torch.rand(9, 1).round()}).items()}
    big_buffer = td3.ReplayBuffer(20, {name: column.shape[1] for name, column in columns.items()}, CPU)
    plain_buffer = plain_td3.ReplayBuffer(20, SIZES, CPU)
    big_buffer.add(columns), plain_buffer.add(*columns.values())

    start, ends = 0.5 * torch.randn(2, 62 + 2 * 66), []
    for script, args in [(td3, big_args), (plain_td3, plain_td3.Args(normalize=False, **flags))]:
        agent, target = script.Agent(SIZES, args), script.Agent(SIZES, args).requires_grad_(False)
        for owner, weights in zip((agent, target), start.clone(), strict=True):
            vector_to_parameters(weights, [*owner.actor.parameters(), *owner.critics.parameters()])
        optimizers = torch.optim.SGD(agent.actor.parameters(), 0.05), torch.optim.SGD(agent.critics.parameters(), 0.02)
        torch.manual_seed(1)
        if script is td3:
            td3.learn(agent, target, td3.Optimizers(*optimizers), big_buffer, actors_turn, args)
        else:
            named = dict(zip(("actor", "critics"), optimizers, strict=True))
            plain_td3.learn(agent, target, named, plain_buffer.sample(24, agent), actors_turn, args)
        ends.append(flat(agent.actor, agent.critics, target.actor, target.critics))
    torch.testing.assert_close(*ends)
    assert (ends[0] - start.flatten()).abs().max() > 1e-3


def test_dqns_target():
    dqn = recipe("dqn")
    batch = dqn.Batch(None, None, torch.ones(2, 1), torch.tensor([[2.0, 6], [8, 4]]), torch.tensor([[0], [1]]))
    assert dqn.td_target(SimpleNamespace(critic=lambda obs: obs), batch, dqn.Args(gamma=0.5)).tolist() == [[4], [1]]


def test_resets_start_the_networks_afresh_but_for_the_last_stretch_and_resume_exactly(monkeypatch):
    mine = recipe("resets")
    resets, flags = spy(monkeypatch, mine, "reset"), tiny("plain_td3", reset_every=24)
    state = saved(mine.train(mine.Args(**flags, run_dir="whole")))["state"]
    assert len(resets) == 3 and state["critics"]["state"][0]["step"] == 24
    with pytest.raises(Crash):
        at_step(70, crash)
        mine.train(mine.Args(**flags, run_dir="run"))
    assert_same_run(mine.train(mine.Args(resume="run")), "whole")


def test_on_one_copy_the_rank_of_the_trajectories_metric_follows_their_number(monkeypatch):
    mine = recipe("final_state")
    estimates = spy(monkeypatch, mine, "score_jacobian")
    flags = dict(num_envs=1, num_steps=60, kwng_basis=64, total_timesteps=60, run_dir="run")
    mine.train(mine.Args(**tiny("ppo_kwng", **flags)))
    assert len(estimates[0][1][0]) == 12 and torch.linalg.matrix_rank(estimates[0][1][0]) > 6


def test_the_score_functions_jacobian_is_that_of_a_random_walks_final_state(monkeypatch):
    """Three steps of N(μ, σ²) from 0 end at z ~ N(3μ, 3σ²), where the kernel's mean has a closed form."""
    mine = recipe("final_state")
    weights = {"mean": torch.tensor([0.4, -0.2]), "std": torch.tensor([0.5, 0.9])}
    actions = weights["mean"] + weights["std"] * torch.randn(3, 40_000, 2)
    batch = SimpleNamespace(final_obs=actions.sum(0).repeat(3, 1), last=torch.arange(120_000) >= 80_000)
    calls = spy(monkeypatch, mine, "kernel_derivatives")
    jacobian, derivatives = mine.score_jacobian(
        lambda varied: mine.log_prob(*varied.values(), actions.flatten(0, 1)), weights, batch, 16
    )
    z, coordinates, _ = calls[0][0]
    h = (z[:16, None] - z).square().sum(-1).mean() / 2

    def mean_kernel(u, theta):
        mean, variance = 3 * theta[:2], 3 * theta[2:] ** 2
        return ((h / (h + variance)).sqrt() * torch.exp(-((u - mean) ** 2) / (2 * (h + variance)))).prod()

    mixed, theta = torch.func.jacrev(torch.func.grad(mean_kernel), argnums=1), torch.cat([*weights.values()])
    expected = torch.stack([mixed(z[a], theta)[i] for a, i in enumerate(coordinates)])
    assert (jacobian - expected).norm() < 0.03 * expected.norm()
    whitened, _ = mine.whiten(derivatives, jacobian)  # W² = ‖Δ(3μ)‖² + ‖Δ(√3·σ)‖², approached from below
    shares = (whitened**2).sum(0) / torch.tensor([9, 9, 3, 3])
    assert shares.min() > 0.7 and shares.max() < 1.1


def test_each_step_knows_where_its_trajectory_ends(monkeypatch):
    mine = recipe("final_state")
    batches = spy(monkeypatch, mine, "collect")
    mine.train(mine.Args(**tiny("ppo_kwng", total_timesteps=16, norm_obs=False, run_dir="run")))
    batch = batches[0][1]  # two environments, eight steps, and episodes of five whose first observation counts them
    assert batch.final_obs[::2, 0].tolist() == [5] * 5 + [3] * 3
    assert batch.last[::2].nonzero().flatten().tolist() == [4, 7]


def test_sacs_log_probability_is_torchs():
    sac = recipe("sac")
    agent, obs = sac.Agent(SIZES, sac.Args(hidden_size=5)).double(), 2 * torch.randn(20, 3).double()
    actions, log_probs = agent.policy(obs)
    mean, log_std = agent.actor(obs).chunk(2, dim=1)
    normal = distributions.Normal(mean, log_std.exp())
    expected = distributions.TransformedDistribution(normal, distributions.TanhTransform()).log_prob(actions).sum(1)
    torch.testing.assert_close(log_probs[:, 0], expected)


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_n_step_rows_are_the_discounted_sums_and_every_update_is_made(end):
    mine = recipe("n_steps")
    flags = tiny("plain_td3", {"reward": 1, "end": end}, num_envs=1, total_timesteps=20, gamma=0.9, run_dir="run")
    state = saved(mine.train(mine.Args(**flags)))["state"]
    rows = state["buffer"]["rows"][:5]
    np.testing.assert_allclose(rows[:, [0, 5, 6]].T, [range(5), [2.71] * 3 + [1.9, 1], [3, 4, 5, 5, 5]], rtol=1e-6)
    last_three = [0, 0, 0] if end == "terminated" else [0.729, 0.81, 0.9]
    np.testing.assert_allclose(0.9 * (1 - rows[:, -1]), [0.729, 0.729, *last_three], atol=1e-6)
    assert state["critics"]["state"][0]["step"] == 20 - 16

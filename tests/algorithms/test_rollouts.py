"""What a script stores is what happened, and what it plays is drawn as its equations say."""

import numpy as np
import pytest
import torch
from helpers import WITH_UNITS, load, spy, train

from common.harness import Sizes

SIZES = Sizes((3,), 2, low=(-1, -1), high=(1, 1))
ON_POLICY = ["ppo_kwng", "ppo_kl", "trpo"]  # plain PPO is held equal to ppo_kl.py


def values_in_gae(name, monkeypatch):
    """What GAE gets, from a critic whose value is the observation's first number."""
    script, calls, real = load(name), [], load(name).gae
    mlp = script.mlp

    def first_number(inputs, outputs, gain, args):
        if outputs > 1:
            return mlp(inputs, outputs, gain, args)
        critic = torch.nn.Linear(inputs, 1)
        critic.load_state_dict({"weight": torch.eye(1, inputs), "bias": torch.zeros(1)})
        return torch.nn.Sequential(critic)

    monkeypatch.setattr(script, "mlp", first_number)
    monkeypatch.setattr(script, "gae", lambda **columns: calls.append(columns) or real(**columns))
    return calls


@pytest.mark.parametrize("name", ON_POLICY)
def test_stored_transitions_are_the_true_ones(name, monkeypatch):
    """The observation counts steps, in one reused array. No reset is stored, and no final observation is lost."""
    calls = values_in_gae(name, monkeypatch)
    train(name, "run", norm_obs=False, total_timesteps=16)
    counts, next_counts = calls[0]["values"], calls[0]["next_values"]
    assert (next_counts == counts + 1).all() and next_counts.unique().tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ON_POLICY)
def test_values_of_neighbouring_steps_cancel_while_the_statistics_move(name, monkeypatch):
    calls = []
    monkeypatch.setattr(load(name), "gae", lambda **columns: calls.append(columns) or columns["rewards"])
    train(name, "run", {"length": 50}, total_timesteps=16)
    torch.testing.assert_close(calls[0]["next_values"][:-1], calls[0]["values"][1:])


@pytest.mark.parametrize("name", ON_POLICY)
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_a_rollouts_advantages_from_its_own_transitions(name, end, monkeypatch):
    """Episodes of 3 steps at a reward of 2. The scaler divides by the spread of the running discounted return."""
    collects, calls = spy(monkeypatch, load(name), "collect"), values_in_gae(name, monkeypatch)
    train(name, "run", {"length": 3, "reward": 2, "end": end}, total_timesteps=16, gamma=0.9, gae_lambda=0.7)
    values, next_values = calls[0]["values"], calls[0]["next_values"]
    reward = 2 / np.std([2, 3.8, 5.42] * 2 + [2, 3.8])
    expected = torch.zeros(9, 2)
    for t in reversed(range(8)):
        last = t % 3 == 2
        following = 0 if last and end == "terminated" else 0.9 * next_values[t]
        expected[t] = reward + following - values[t] + (0 if last else 0.63 * expected[t + 1])
    expected = expected[:8].flatten()
    torch.testing.assert_close(collects[0][1].advantages, expected)
    torch.testing.assert_close(collects[0][1].norm_advantages, (expected - expected.mean()) / expected.std())


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_rollouts_actions_come_from_its_stored_policy_on_normalised_observations(name, monkeypatch):
    collects = spy(monkeypatch, load(name), "collect")
    train(name, "run", {"offset": 1000}, num_steps=500, total_timesteps=1000, init_log_std=-1.2)
    ((agent, *_), batch) = collects[0]
    mean, std = (
        (batch.old_mean, batch.old_std)
        if name == "ppo_kwng"
        else (batch.old_policy[:, :2], batch.old_policy[:, 2:].exp())
    )
    noise = (batch.actions - mean) / std
    assert (noise.mean().item(), noise.std().item(), std.log().mean().item()) == pytest.approx((0, 1, -1.2), abs=0.06)
    assert agent.obs_stats.count == 1000 and batch.obs[100:].mean().abs() < 0.1


@pytest.mark.parametrize("name", WITH_UNITS)
def test_plain_exploration_is_clipped_gaussian_noise(name):
    _, noise = explored(name, 0.07)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.07), abs=0.003)
    actions, _ = explored(name, 5.0)
    assert (actions.min(), actions.max()) == (-1, 1)


def explored(name, spread):
    script, obs = load(name), torch.zeros(20_000, 3)
    args = script.Args(exploration="gaussian", exploration_noise=spread, hidden_size=4, num_envs=len(obs))
    agent = script.Agent(SIZES, args)
    agent.obs_units.update(agent.obs_units.shift(obs.numpy()))
    if name == "ddpg_replay":
        chosen = script.explore(agent, torch.randn(len(obs), 2), obs)
    else:
        chosen = script.Explorer(2, args).explore(agent, script.Posterior(agent, args), obs)
    actions = chosen["a"].numpy()
    return actions, actions - agent.act(obs.numpy())

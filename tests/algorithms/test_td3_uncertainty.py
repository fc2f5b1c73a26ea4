import copy
import dataclasses

import numpy as np
import pytest
import torch
from helpers import final_return, saved, scalars, spy, table, train
from torch.nn.utils import parameters_to_vector

import td3_uncertainty as td3
from common.harness.envs.spaces import Sizes

NAME, SIZES = "td3_uncertainty", Sizes((3,), 2, low=(-1, 10), high=(1, 20))


def networks(**flags):
    args = td3.Args(**{"hidden_size": 16, "norm_obs": False} | flags)
    agent = td3.Agent(SIZES, args)
    posterior = td3.Posterior(agent, args)
    posterior.redraw_masks()
    return args, agent, posterior


def played(agent, posterior, obs, args, explorer=None):
    """One step's actions, in [−1, 1], and its measures."""
    explorer = explorer or td3.Explorer(2, dataclasses.replace(args, num_envs=len(obs)))
    chosen = explorer.explore(agent, posterior, obs)
    for noise in explorer.children():
        noise.advance(args.noise_correlation, np.zeros(len(obs), bool))
    return agent.bounds.to_unit(chosen["a"]), chosen


def test_batched_samples_are_a_loop_over_masks():
    _, agent, posterior = networks(dropout_rate=0.25)
    obs, pairs = torch.randn(4, 3), torch.randn(4, 5)
    nets, plain = (
        [one.actor, *one.critics, one.rnd.actor_predictor, one.rnd.critic_predictor]
        for one in (posterior.snapshot, agent)
    )
    for k in range(10):
        masks = iter(
            posterior.masks[k, 0].split([layer.in_features for net in nets for layer in net[0:5:2]])
        )  # no two layers share a mask
        for x, net, unmasked in zip([obs, pairs, pairs, obs, pairs], nets, plain, strict=True):
            thinned = copy.deepcopy(unmasked)
            for layer in thinned[0:5:2]:
                layer.weight.data *= next(masks)
            torch.testing.assert_close(posterior(net, x)[k], thinned(x))
    assert posterior.masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert posterior.masks.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("count", [2, 10])  # with 2 samples in 3 dimensions, S is singular
def test_the_explorations_covariance(count):
    samples = torch.randn(count, 3) @ torch.randn(3, 3)
    noise = td3.posterior_noise(samples[:, None], torch.randn(count, 200_000, 1))
    np.testing.assert_allclose(np.cov(noise.T), np.cov(samples.T), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_the_measured_uncertainty_is_the_diagonal_of_s(rate):
    args, agent, posterior = networks(dropout_rate=rate)
    obs = torch.randn(1, 3)
    _, measures = played(agent, posterior, obs, args)
    np.testing.assert_allclose(
        measures["unc"][0], np.cov(posterior(posterior.snapshot.actor, obs)[:, 0].T).diagonal(), atol=1e-7
    )
    assert (measures["unc"] > 1e-12).all() == (rate > 0)


def test_sample_exploration_plays_a_posterior_sample():
    args, agent, posterior = networks(exploration="sample", dropout_rate=0.5)
    obs = torch.randn(1, 3).expand(200, -1)
    actions = played(agent, posterior, obs, args)[0]
    assert ((actions - posterior(posterior.snapshot.actor, obs)).abs() < 1e-6).all(-1).any(0).all() and len(
        actions.unique(dim=0)
    ) >= 10


def test_the_target_worked_out():
    class Target:
        actor = staticmethod(lambda obs: 0.9 * obs)
        critics = (lambda x: x[:, :1] + 10 * x[:, 1:], lambda x: 6 + 0 * x[:, :1])

    rewards, next_obs, terminated, noise = torch.tensor([[1.0, 2, 3, 4], [1, 0, 1, -1], [0, 0, 1, 0], [1, 9, 0, -1]])[
        ..., None
    ]
    batch = td3.Batch(None, None, rewards, next_obs, terminated)
    # The smoothed actions are 1 (clipped to the bound), 0.5 (clipped noise), 0.9 and −1 (clipped to the bound).
    expected = [1 + 0.5 * 6, 2 + 0.5 * 5, 3, 4 + 0.5 * -11]
    assert td3.td_target(Target, batch, rewards, noise, td3.Args(gamma=0.5)).flatten().tolist() == pytest.approx(
        expected
    )


def test_the_bonus_raises_the_target_by_its_weight(monkeypatch):
    args, agent, _ = networks(rnd_bonus=0.7, reward_scale=2)
    monkeypatch.setattr(td3, "rnd_bonus", lambda *_: torch.arange(9.0)[:, None] / 4)
    calls = spy(monkeypatch, td3, "td_target")
    batch = td3.Batch(torch.randn(9, 3), torch.randn(9, 2), torch.ones(9, 1), torch.randn(9, 3), torch.zeros(9, 1))
    td3.critic_loss(agent, copy.deepcopy(agent).requires_grad_(False), batch, torch.randn(9, 2), args)
    rewards = calls[0][0][2]
    assert rewards.mean() == pytest.approx(2.7) and rewards.std() > 0 and not rewards.requires_grad


def test_the_actor_and_the_targets_move_every_second_update(monkeypatch):
    update, moves = td3.learn, []

    def watched(agent, target, *args):
        networks = [agent.critics, agent.actor, target.critics, target.actor]
        before = [parameters_to_vector(network.parameters()) for network in networks]
        logs = update(agent, target, *args)
        moves.append([not parameters_to_vector(n.parameters()).equal(b) for n, b in zip(networks, before, strict=True)])
        return logs

    monkeypatch.setattr(td3, "learn", watched)
    train(NAME, "run")
    assert moves == [[True] * 4, [True, False, False, False]] * 10


def test_masks_and_snapshots_keep_their_schedules(monkeypatch):
    masks, snapshots = spy(monkeypatch, td3.Posterior, "redraw_masks"), spy(monkeypatch, td3.Posterior, "take_snapshot")
    flags = dict(mask_refresh=40, snapshot_every=48, snapshot_source="target", total_timesteps=98)
    state = saved(train(NAME, "run", **flags))["state"]  # the last step makes no update
    assert (len(masks), len(snapshots)) == (3, 2)  # at 0, 40 and 80; and at 48 and 96
    assert torch.equal(state["posterior"]["snapshot.actor.0.weight"], state["target"]["actor.0.weight"])
    key = "rnd.actor_predictor.0.weight"
    assert torch.equal(state["posterior"][f"snapshot.{key}"], state["agent"][key])


def test_the_logs_have_their_columns():
    log = table(
        train(NAME, "run", dropout_rate=0.3, tracked_observations=2, steps_per_epoch=40) / "experiences_log.txt"
    )
    assert " ".join(log) == (
        "Epoch Step o_0 o_1 o_2 a_0 a_1 r o2_0 o2_1 o2_2 unc_0 unc_1 q1_pred q2_pred q1_post_0 q2_post_0 q1_post_1 "
        "q2_post_1 q1_post_2 q2_post_2 rnd_e_act rnd_e_cri d Time truncated env cov_0_1"
    )
    assert log["Step"].tolist() == list(range(96)) and (log["Epoch"] == log["Step"] // 40).all()
    assert (
        np.isnan(log["unc_0"][:16]).all() and log["unc_0"][16:24].max() > 0 and np.isfinite(log["q2_post_2"][16:]).all()
    )
    assert " ".join(table("run/dropout_sample_observation.txt")) == "Observation o_0 o_1 o_2"
    assert table("run/dropout_sample_observation.txt")["Observation"].tolist() == [0, 1]
    tracked = table("run/dropout_uncertainty.txt")
    each = "Obs{0}_unc_0 Obs{0}_unc_1 Obs{0}_rnd_t_0 Obs{0}_rnd_p_0 Obs{0}_rnd_t_1 Obs{0}_rnd_p_1 Obs{0}_rnd_error"
    assert " ".join(tracked) == f"Epoch Step {each.format(0)} {each.format(1)} Obs0_cov_0_1 Obs1_cov_0_1"
    misses = [tracked[f"Obs1_rnd_t_{i}"] - tracked[f"Obs1_rnd_p_{i}"] for i in range(2)]
    np.testing.assert_allclose(tracked["Obs1_rnd_error"], np.hypot(*misses), rtol=1e-4)


def test_plain_td3_measures_nothing():
    folder = train(NAME, "run", uncertainty=False)
    assert not any("rnd" in tag or "uncertainty" in tag for tag in scalars(folder)) and not list(
        folder.glob("dropout*")
    )
    assert np.isnan(table(folder / "experiences_log.txt")["unc_0"]).all()


def test_it_learns_and_rnd_knows_where_it_has_been():
    flags = dict(total_timesteps=800, learning_starts=200, hidden_size=32, batch_size=64, buffer_size=999, gamma=0.5)
    flags |= dict(updates_per_step=0.5, learning_rate=5e-3, rnd_hidden_size=16, eval_every=0, checkpoint_every=0)
    folder = train(NAME, "run", env_id="toy_envs:Aim-v0", **flags)
    assert final_return(folder) > 3.4
    obs = torch.tensor([[-1.0], [1], [-9], [9]])
    for miss in td3.load_agent(folder).rnd(obs, torch.cat([obs, obs / 2], dim=1)):
        assert miss[:2].abs().mean() < 0.2 * miss[2:].abs().mean()


def test_covariance_exploration_is_centred_on_the_live_actor_and_has_its_floor():
    args, agent, posterior = networks(covariance_scale=0.3, noise_floor=0.02, dropout_rate=0.25)
    agent.actor[4].bias.data += 0.3
    obs = torch.randn(1, 3).expand(50_000, -1)
    actions, _ = played(agent, posterior, obs, args)
    spread = np.cov(posterior(posterior.snapshot.actor, obs[:1])[:, 0].T)
    torch.testing.assert_close(actions.mean(0), agent.actor(obs[0]), atol=2e-3, rtol=0)
    assert 0.3 * spread.max() > 5e-4  # or the floor would hide it
    np.testing.assert_allclose(np.cov(actions.T), 0.3 * spread + 4e-4 * np.eye(2), atol=5e-5, rtol=0.03)


def test_the_logs_have_the_whole_covariance_and_values_in_the_rewards_units(monkeypatch):
    explored, measure, values = spy(monkeypatch, td3, "posterior_noise"), td3.measure, []

    choices = spy(monkeypatch, td3.Explorer, "explore")

    def watched(agent, posterior, obs, actions, samples):
        values.append(agent.critics[1](torch.cat([obs, actions], 1))[:, 0].detach())
        return measure(agent, posterior, obs, actions, samples)

    monkeypatch.setattr(td3, "measure", watched)
    folder = train(NAME, "run", {"act": 3, "reward": -40}, dropout_rate=0.3, snapshot_every=999, mask_refresh=999)
    log, tracked, state = table("run/experiences_log.txt"), table("run/dropout_uncertainty.txt"), saved(folder)["state"]
    np.testing.assert_allclose(log["q2_pred"][16:], 40 * torch.cat(values), rtol=1e-5)

    def assert_is_the_covariance(columns, row, prefix, samples):
        for (i, j), expected in np.ndenumerate(np.cov(samples.T)):
            name = f"unc_{i}" if i == j else f"cov_{min(i, j)}_{max(i, j)}"
            assert columns[prefix + name][row] == pytest.approx(expected, rel=1e-3, abs=1e-9) and expected != 0

    assert_is_the_covariance(log, -1, "", explored[-1][0][0][:, 1])
    agent, posterior = choices[-1][0][1:3]
    assert_is_the_covariance(
        tracked, -1, "Obs4_", posterior(posterior.snapshot.actor, agent.obs_units(state["tracked"]))[:, 4]
    )


@pytest.mark.parametrize("exploration", ["covariance", "gaussian"])
def test_the_exploration_lasts_and_keeps_its_covariance(exploration):
    flags = dict(covariance_scale=0.3, noise_floor=0.02, dropout_rate=0.1, exploration_noise=0.05)
    args, agent, posterior = networks(exploration=exploration, noise_correlation=0.7, num_envs=40_000, **flags)
    noises, obs = td3.Explorer(2, args), torch.randn(1, 3).expand(40_000, -1)
    _, earlier, later = (played(agent, posterior, obs, args, noises)[0] for _ in range(3))
    expected = 0.3 * np.cov(posterior(posterior.snapshot.actor, obs[:1])[:, 0].T) + 4e-4 * np.eye(2)
    expected = 0.0025 * np.eye(2) if exploration == "gaussian" else expected
    both = np.cov(torch.cat([earlier, later], 1).T)
    np.testing.assert_allclose(both, np.kron([[1, 0.7], [0.7, 1]], expected), atol=5e-5, rtol=0.03)


def test_the_bonus_fades_as_the_states_grow_familiar(monkeypatch):
    bonuses = spy(monkeypatch, td3, "rnd_bonus")
    flags = dict(total_timesteps=600, learning_rate=1e-2, rnd_bonus=0.1, eval_every=0, checkpoint_every=0)
    train(NAME, "run", env_id="toy_envs:Aim-v0", updates_per_step=0.5, **flags)
    early, late = (torch.cat([bonus for _, bonus in part]).mean() for part in (bonuses[:5], bonuses[-20:]))
    assert early > 0.6 and late < 0.4


@pytest.mark.slow
def test_with_dropout_in_training_the_spread_is_lower_on_visited_states_than_on_far_ones():
    flags = dict(total_timesteps=800, learning_starts=200, hidden_size=64, batch_size=64, buffer_size=999, gamma=0.5)
    flags |= dict(updates_per_step=1, learning_rate=5e-3, eval_every=0, checkpoint_every=0, dropout_rate=0.05)
    spreads = {}
    for dropout in (True, False):
        agent = td3.load_agent(train(NAME, str(dropout), env_id="toy_envs:Aim-v0", train_dropout=dropout, **flags))
        posterior = td3.Posterior(agent, td3.Args(posterior_samples=500, dropout_rate=0.05))
        posterior.redraw_masks()
        obs = agent.observe(np.float32([[-1], [1], [-6], [6]]))
        spreads[dropout] = (
            posterior(posterior.snapshot.critics[0], torch.cat([obs, agent.actor(obs)], 1)).std(0).view(2, 2).mean(1)
        )
    visited, far = spreads[True]
    assert visited < 0.7 * far and visited < spreads[False][0]

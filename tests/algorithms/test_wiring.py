"""What `train` hands to the equations: each flag, count and schedule arrives where it belongs."""

import itertools
from collections import Counter

import numpy as np
import plain_td3
import pytest
import torch
from helpers import OFF_POLICY, ON_POLICY, WITH_UNITS, load, saved, scalars, spy, table, train

import ga_eps as ga
import ppo_kl
import ppo_kwng
import td3_uncertainty as td3
import trpo
from common.stats import RunningUnits

QUIET = dict(episodes=0, checkpoint_every=0)


def before_each(monkeypatch, owner, name, look):
    """Collect `look(*arguments)` as `owner.name` is called, since tensors among them change later."""
    real, seen = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (seen.append(look(*args)), real(*args, **kwargs))[1])
    return seen


# ---- On-policy


@pytest.mark.parametrize("name", ON_POLICY)
def test_each_epoch_has_every_row_once_in_an_order_of_its_own(name, monkeypatch):
    script = load(name)
    batches = spy(monkeypatch, script, "collect")
    function, first_obs = {
        "ppo_kl": ("compute_gradients", lambda _, batch, rows, *__: batch.obs[rows]),
        "ppo_kwng": ("descent_directions", lambda _, __, batch, draws, *___: batch.obs[draws.rows]),
        "trpo": ("critic_gradients", lambda _, obs, *__: obs),
        "plain_ppo": ("compute_gradients", lambda _, minibatch, __: minibatch.obs),
    }[name]
    seen = before_each(monkeypatch, script, function, first_obs)
    train(name, "run", total_timesteps=16, update_epochs=3, num_minibatches=4, **QUIET)
    epochs = [torch.cat(seen[start : start + 4]).tolist() for start in (0, 4, 8)]
    assert [len(rows) for rows in seen] == [4] * 12 and epochs[0] != epochs[1] != epochs[2]
    assert all(sorted(epoch) == sorted(batches[0][1].obs.tolist()) for epoch in epochs)


@pytest.mark.parametrize(
    ("name", "flags", "rates"),
    [
        ("plain_ppo", {}, [[0.03], [0.02], [0.01]]),
        ("ppo_kl", dict(critic_learning_rate=0.09), [[0.03, 0.09], [0.02, 0.06], [0.01, 0.03]]),
        ("ppo_kl", dict(anneal_lr=False), [[0.03]] * 3),
        ("ppo_kwng", dict(kwng_critic_step=0.06), [[0.03, 0.06], [0.02, 0.04], [0.01, 0.02]]),
        ("trpo", {}, [[0.03]] * 3),
    ],
    ids=str,
)
def test_every_optimizer_has_its_rate_in_every_rollout(name, flags, rates, monkeypatch):
    def look(*arguments):
        optimizers = arguments[2].values() if name == "ppo_kwng" else [arguments[1]]
        return [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]

    seen = before_each(monkeypatch, load(name), "fit_critic" if name == "trpo" else "learn", look)
    train(name, "run", total_timesteps=48, learning_rate=0.03, **flags, **QUIET)
    np.testing.assert_allclose(seen, rates)


@pytest.mark.parametrize("name", ["ppo_kwng", "ppo_kl", "trpo"])
@pytest.mark.parametrize(("flags", "reward"), [(dict(norm_reward=False), 7), (dict(clip_reward=0.01), 0.01)], ids=str)
def test_the_flags_that_scale_rewards_and_advantages(name, flags, reward, monkeypatch):
    calls, real = [], load(name).gae
    monkeypatch.setattr(load(name), "gae", lambda **columns: calls.append(columns) or real(**columns))
    batches = spy(monkeypatch, load(name), "collect")
    train(name, "run", {"reward": 7}, total_timesteps=16, norm_adv=False, **flags, **QUIET)
    np.testing.assert_allclose(calls[0]["rewards"], reward)
    assert batches[0][1].norm_advantages.equal(batches[0][1].advantages)


@pytest.mark.parametrize(("kl", "factor"), [(0.0049, 0.5), (0.0051, 1), (0.0115, 1), (0.0199, 1), (0.0201, 1.5)])
def test_beta_moves_only_outside_half_and_twice_the_target(kl, factor):
    assert ppo_kl.adapt_beta(torch.tensor(2.0), torch.tensor(kl), 0.01) == 2 * factor


@pytest.mark.parametrize(
    ("flags", "betas"),
    [(dict(target_kl=1e-12), [0.4, 0.6, 0.9]), (dict(target_kl=9), [0.4, 0.2, 0.1]), (dict(kl_penalty=False), [0] * 3)],
    ids=str,
)
def test_the_loss_gets_beta_as_it_adapts_once_a_rollout(flags, betas, monkeypatch):
    seen = before_each(monkeypatch, ppo_kl, "ppo_loss", lambda _, __, ___, beta, ____: beta.item())
    train("ppo_kl", "run", total_timesteps=48, kl_coef=0.4, learning_rate=0.03, **flags, **QUIET)
    assert seen == pytest.approx(np.repeat(betas, 2))


def test_kwng_gets_its_clip_range_its_damping_and_a_new_metric_for_each_rollout(monkeypatch):
    def look(theta, agent, batch, draws, clip, damping, metrics, args):
        return clip.item(), damping.item(), metrics

    seen = before_each(monkeypatch, ppo_kwng, "descent_directions", look)
    estimates = spy(monkeypatch, ppo_kwng, "estimate_metrics")
    flags = dict(clip_coef=0.3, anneal_clip=True, kwng_damping=0.7, kwng_states=5)
    train("ppo_kwng", "run", total_timesteps=48, **flags, **QUIET)
    np.testing.assert_allclose([row[:2] for row in seen], [(clip, 0.7) for clip in np.repeat([0.3, 0.2, 0.1], 2)], 1e-6)
    assert [id(row[2]) for row in seen] == [id(metrics) for _, metrics in estimates for _ in range(2)]
    assert [len(arguments[3].rows) for arguments, _ in estimates] == [5] * 3


def test_kwng_keeps_each_states_test_functions_from_epoch_to_epoch(monkeypatch):
    seen = before_each(monkeypatch, ppo_kwng, "descent_directions", lambda _, __, batch, *___: batch.beta.clone())
    flags = dict(update_epochs=2, shared_noise=False, total_timesteps=32)
    train("ppo_kwng", "run", **flags, **QUIET)
    assert [int(beta.flatten(1).any(1).sum()) for beta in seen] == [0, 8, 16, 16] * 2


def test_kwng_counts_its_gradient_steps_across_rollouts(monkeypatch):
    steps = spy(monkeypatch, ppo_kwng, "descend")
    adapted = before_each(monkeypatch, ppo_kwng, "adapt_damping", lambda *_: len(steps) - 1)
    train("ppo_kwng", "run", total_timesteps=48, update_epochs=2, kwng_adapt_every=5, **QUIET)
    assert adapted == [0, 5, 10]


@pytest.mark.parametrize("name", ["ppo_kl", "trpo"])
def test_with_masks_a_policy_that_has_not_moved_has_no_divergence(name):
    still = dict(learning_rate=1e-12) if name == "ppo_kl" else dict(max_kl=1e-9)
    folder = train(name, "run", {"by": "info"}, env_id="case_envs:Strict-v0", total_timesteps=16, **still, **QUIET)
    assert scalars(folder)["losses/kl"][0][1] == pytest.approx(0, abs=1e-6)


def test_trpo_steps_once_on_each_rollout_and_fits_the_critic_to_its_returns(monkeypatch):
    batches, steps = spy(monkeypatch, trpo, "collect"), spy(monkeypatch, trpo, "update_actor")
    fits = spy(monkeypatch, trpo, "critic_loss")
    train("trpo", "run", total_timesteps=32, num_minibatches=1, critic_l2=0.3, **QUIET)
    assert [id(arguments[1]) for arguments, _ in steps] == [id(batch) for _, batch in batches]
    for ((_, _, returns, l2), _), (_, batch) in zip(fits, batches, strict=True):
        assert l2 == 0.3 and sorted(returns.tolist()) == sorted((batch.advantages + batch.old_values).tolist())


# ---- Off-policy


@pytest.mark.parametrize(("frequency", "turns"), [(2, [0, 2, 4, 6]), (4, [0, 4])])
def test_plain_td3s_actor_waits_and_each_transition_earns_one_update(frequency, turns, monkeypatch):
    critics = spy(monkeypatch, plain_td3, "critic_gradients")
    actors = before_each(monkeypatch, plain_td3, "actor_gradients", lambda *_: len(critics) - 1)
    train("plain_td3", "run", total_timesteps=24, policy_frequency=frequency, batch_size=7, **QUIET)
    assert actors == turns and [len(arguments[2].obs) for arguments, _ in critics] == [7] * 8


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_policy_acts_after_the_warm_up_and_the_targets_lag_behind_it(name, monkeypatch):
    owner, function = {"plain_td3": (plain_td3.Agent, "sample"), "td3_uncertainty": (td3.Explorer, "explore")}.get(
        name, (load(name), "explore")
    )
    acts = spy(monkeypatch, owner, function)
    state = saved(train(name, "run", total_timesteps=40, learning_rate=0.07, tau=0.1, **QUIET))["state"]
    assert len(acts) == (40 - 16) // 2
    optimizers = [part for part in state.values() if isinstance(part, dict) and "param_groups" in part]
    assert [optimizer["param_groups"][0]["lr"] for optimizer in optimizers] == [0.07, 0.07]
    for key in (key for key in state["agent"] if key.startswith(("actor", "critic")) and key.endswith("4.bias")):
        assert not state["agent"][key].equal(state["target"][key])


def test_plain_td3_explores_with_its_noise_and_its_statistics_follow_the_data():
    flags = dict(exploration_noise=0.05, learning_rate=1e-12, num_envs=50, learning_starts=1000, total_timesteps=1100)
    folder = train("plain_td3", "run", {"reward": 3}, buffer_size=1100, **flags, **QUIET)
    agent, rows = plain_td3.load_agent(folder), saved(folder)["state"]["buffer"]["rows"]
    noise = rows[1000:, 3:5] - agent.actor(agent.obs_units(rows[1000:, :3])).detach()
    assert noise.std() == pytest.approx(0.05, rel=0.15) and rows[:1000, 3:5].std() == pytest.approx(3**-0.5, rel=0.05)
    torch.testing.assert_close(agent.obs_units.mean, rows[:, :3].mean(0), atol=0.05, rtol=0)
    assert agent.reward_units.spread == pytest.approx(3)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_critics_follow_the_rewards_scale_only_after_the_warm_up(name, monkeypatch):
    tracked = spy(monkeypatch, RunningUnits, "track")
    train(name, "run", total_timesteps=24, **QUIET)
    reward_units = next(arguments[0] for arguments, _ in tracked if len(arguments) == 3)
    layers = [arguments[2] for arguments, _ in tracked if arguments[0] is reward_units]
    assert [bool(each) for each in layers] == [False] * 8 + [True] * 4


@pytest.mark.parametrize(("name", "noises"), [("td3_uncertainty", 2), ("ddpg_replay", 1)])
def test_every_noise_advances_at_every_step_with_the_right_correlation(name, noises, monkeypatch):
    calls, real = {}, load(name).OrnsteinUhlenbeck.advance

    def advance(noise, rho, done):
        calls.setdefault(noise, []).append((rho, done.all()))
        real(noise, rho, done)

    monkeypatch.setattr(load(name).OrnsteinUhlenbeck, "advance", advance)
    flags = dict(noise_correlation=0.6, warm_up_correlation=0.9, total_timesteps=24)
    train(name, "run", {"end": "truncated"}, **flags, **QUIET)
    expected = [(0.7 if step < 8 else 0.6, step % 5 == 4) for step in range(12)]
    np.testing.assert_allclose([*calls.values()], [expected] * noises)


def test_td3_explores_with_both_of_its_noises_as_they_stand(monkeypatch):
    states = before_each(monkeypatch, td3.Explorer, "explore", lambda explorer, *_: explorer.weight_noise.value.clone())
    weights = before_each(monkeypatch, td3, "posterior_noise", lambda _, weights: weights.clone())
    train("td3_uncertainty", "run", total_timesteps=24, **QUIET)
    assert len(weights) == 4 and torch.stack(weights).equal(torch.stack(states))


@pytest.mark.parametrize("name", WITH_UNITS)
def test_the_updates_are_as_many_as_were_earned(name, monkeypatch):
    updates = spy(monkeypatch, load(name), "learn")
    train(name, "run", total_timesteps=24, updates_per_step=1.5, **QUIET)
    assert len(updates) == 12 and all(arguments[0] is not arguments[1] for arguments, _ in updates)


def test_td3_draws_masks_and_takes_snapshots_each_on_its_own_schedule(monkeypatch):
    masks, snapshots = spy(monkeypatch, td3.Posterior, "redraw_masks"), spy(monkeypatch, td3.Posterior, "take_snapshot")
    train("td3_uncertainty", "run", total_timesteps=26, mask_refresh=4, snapshot_every=10, **QUIET)
    assert (len(masks), len(snapshots)) == (7, 2)


@pytest.mark.parametrize("name", WITH_UNITS)
def test_prefilled_transitions_shorten_the_random_warm_up(name, monkeypatch):
    log = train(name, "logged", total_timesteps=10, learning_starts=4, **QUIET) / "experiences_log.txt"
    random_steps = spy(monkeypatch, load(name), "to_uniform")
    train(name, "run", total_timesteps=12, prefill=str(log), **QUIET)
    assert len(random_steps) == (16 - 10) // 2


# ---- The genetic algorithm


def test_the_rollouts_get_epsilon_as_it_falls(monkeypatch):
    seen = before_each(monkeypatch, ga.Player, "play_together", lambda _, __, ___, epsilon, step: (step, epsilon))
    chosen = before_each(monkeypatch, ga.Agent, "choose", lambda _, __, *rest: rest[:1])
    flags = dict(start_e=0.8, end_e=0.2, exploration_fraction=0.5, total_timesteps=60, num_envs=3, norm_obs=False)
    train("ga_eps", "run", {"act": "discrete"}, **flags, **QUIET)
    np.testing.assert_allclose(seen, [(0, 0.8), (15, 0.5), (30, 0.2), (45, 0.2)])
    np.testing.assert_allclose(np.ravel(chosen), np.repeat([0.8, 0.5, 0.2, 0.2], 5))
    assert [value for _, value in scalars("run")["charts/epsilon"]] == pytest.approx([0.8, 0.5, 0.2, 0.2])


def test_every_pair_of_parents_breeds_as_often_as_another():
    args = ga.Args(num_parents=4, num_children=1200)
    pairs = Counter((task.first, task.second) for task in ga.plan(0, 0, args)[:1200])
    assert (
        set(pairs) == set(itertools.permutations(range(4), 2)) and 70 < min(pairs.values()) < max(pairs.values()) < 130
    )


def test_no_two_episodes_share_a_seed_and_each_leader_plays_its_share():
    flags = dict(num_children=5, child_episodes=2, num_leaders=3, leader_episodes=4)
    plans = [ga.plan(generation, 0, ga.Args(seed=seed, **flags)) for seed in (1, 2) for generation in (0, 1)]
    assert len({task.episode_seed for tasks in plans for task in tasks}) == 4 * (10 + 12)
    assert len({task.genome_seed for tasks in plans for task in tasks[:10]}) == 4 * 5
    assert [task[:2] for task in plans[0][10:]] == [(leader, None) for leader in range(3) for _ in range(4)]


def test_each_generation_is_planned_for_its_number_and_step_and_played_from_its_seeds(monkeypatch):
    plans, resets = spy(monkeypatch, ga, "plan"), []
    reset = ga.harness.PlainEnv.reset
    monkeypatch.setattr(ga.harness.PlainEnv, "reset", lambda env, seed: resets.append(seed) or reset(env, seed=seed))
    train("ga_eps", "run", total_timesteps=45, **QUIET)
    assert [arguments[:2] for arguments, _ in plans] == [(0, 0), (1, 15), (2, 30)]
    assert resets[1:] == [task.episode_seed for _, tasks in plans for task in tasks]  # after the random episode
    assert table("run/episodes.tsv")["step"].tolist() == list(range(5, 50, 5))


def test_the_first_generation_keeps_its_weights_and_sees_normalised_observations(monkeypatch):
    inputs = spy(monkeypatch, ga.Agent, "observe")
    agent = ga.load_agent(train("ga_eps", "run", {"offset": 1000}, total_timesteps=15, mutation_std=0, **QUIET))
    seen = torch.cat([obs for _, obs in inputs])
    assert 0.5 < seen[:, 0].std() < 1.5 and seen[:, 0].mean().abs() < 1
    ((weights, _),) = ga.unpack(agent.genomes, agent.shapes)
    assert weights.abs().min() > 0 and 0.02 < weights.std() < 0.1


def test_a_warm_start_forgets_what_every_parent_scored(monkeypatch):
    train("ga_eps", "source", total_timesteps=30, **QUIET)
    plays = before_each(monkeypatch, ga, "next_generation", lambda agent, *_: agent.plays.tolist())
    train("ga_eps", "run", init_from="source", total_timesteps=15, **QUIET)
    assert plays == [[0, 0]] and ga.load_agent("source").plays.all()

"""What both off-policy scripts share: normalisation, and Ornstein–Uhlenbeck noise."""

import numpy as np
import pytest
import torch
from helpers import WITH_UNITS, final_return, load, raw_rows, saved, table, train

from common.stats import RunningUnits
from td3_uncertainty import Args, OrnsteinUhlenbeck, to_uniform, warm_up_rho

each_script = pytest.mark.parametrize("name", WITH_UNITS)


def test_the_noise_is_standard_normal_from_its_first_step_and_starts_afresh_with_an_episode():
    noise = OrnsteinUhlenbeck(20_000, 2, 1)
    first = noise.value.clone()
    noise.advance(0.7, np.array([False, False]))
    second = noise.value.clone()
    noise.advance(0.7, np.array([False, True]))
    draws = torch.cat([first, second, noise.value], dim=2)
    lags = np.abs(np.subtract.outer(range(3), range(3)))
    np.testing.assert_allclose(draws[:, 0].T.cov(), 0.7**lags, atol=0.03)
    np.testing.assert_allclose(draws[:, 1].T.cov(), [[1, 0.7, 0], [0.7, 1, 0], [0, 0, 1]], atol=0.03)
    np.testing.assert_allclose(to_uniform(second[:, 0, 0]).sort().values, np.linspace(-1, 1, 20_000), atol=0.03)


@pytest.mark.parametrize(("width", "rho"), [(1, 0.98), (3, 0.82), (6, 0), (1000, 0)])
def test_the_warm_up_lasts_less_long_in_more_dimensions(width, rho):
    assert warm_up_rho(width, Args(warm_up_correlation=0.98)) == pytest.approx(rho)


@each_script
def test_warm_up_is_uniform_and_lasts_within_an_episode_only(name):
    flags = dict(num_envs=50, total_timesteps=5000, learning_starts=4996, eval_every=0, checkpoint_every=0)
    actions = table(train(name, "run", warm_up_correlation=0.9, **flags) / "experiences_log.txt")["a_1"]
    np.testing.assert_allclose(np.sort(actions), np.linspace(10, 20, 5000), atol=0.4)
    episodes = actions.reshape(20, 5, 50)
    # Two uniform variables made from normal ones of correlation ρ have the correlation (6/π)·asin(ρ/2).
    within = np.corrcoef(episodes[:, :-1].ravel(), episodes[:, 1:].ravel())[0, 1]
    assert within == pytest.approx(6 / np.pi * np.arcsin(0.7 / 2), abs=0.04)  # two dimensions: 1 − 3·0.1
    assert abs(np.corrcoef(episodes[:-1, -1].ravel(), episodes[1:, 0].ravel())[0, 1]) < 0.1


@each_script
def test_the_units_change_no_action_and_the_buffer_and_log_stay_raw(name):
    logs = []
    for obs_unit, reward_unit in [(1, 1), (1000, 1e6), (1e-5, 1e-6)]:
        env = dict(obs_unit=obs_unit, reward_unit=reward_unit)
        folder = train(name, f"run{obs_unit}", env, env_id="toy_envs:Units-v0", buffer_size=99)
        logs.append(log := table(folder / "experiences_log.txt"))
        for column, unit in [("a_0", 1), ("a_1", 1), ("o_0", obs_unit), ("r", reward_unit)]:
            np.testing.assert_allclose(log[column] / unit, logs[0][column], atol=1e-4)
        np.testing.assert_allclose(
            raw_rows(folder)[:, [0, -5]] / torch.tensor([obs_unit, reward_unit]),
            np.c_[logs[0]["o_0"], logs[0]["r"]],
            atol=1e-4,
        )


@pytest.mark.parametrize(("name", "reward_unit"), list(zip(WITH_UNITS, [1e6, 1e-6], strict=True)))
def test_it_learns_in_millimetres(name, reward_unit):
    flags = dict(total_timesteps=700, learning_starts=200, hidden_size=32, batch_size=64, buffer_size=999, gamma=0.5)
    flags |= dict(updates_per_step=1, learning_rate=5e-3, eval_every=0, checkpoint_every=0)
    folder = train(name, "run", dict(obs_unit=1000, reward_unit=reward_unit), env_id="toy_envs:Units-v0", **flags)
    assert final_return(folder) / reward_unit > -0.2


@each_script
def test_the_statistics_count_each_transition_once_and_prefilled_ones_too(name):
    flags = dict(
        num_envs=20, total_timesteps=600, learning_starts=596, buffer_size=2000, eval_every=0, checkpoint_every=0
    )
    train(name, "first", **flags)
    folder = train(name, "second", prefill="first/experiences_log.txt", seed=2, **flags)
    agent, rows = load(name).load_agent(folder), saved(folder)["state"]["buffer"]["rows"]
    counted = rows[: agent.obs_units.count]
    assert 0.99 * 1200 < len(counted) <= 1200
    torch.testing.assert_close(agent.obs_units.mean, counted[:, :3].mean(0))
    torch.testing.assert_close(agent.obs_units.spread, counted[:, :3].std(0, correction=0))
    rewards = rows[: agent.reward_units.count // 2, -5]  # each counts once with either sign
    torch.testing.assert_close(agent.reward_units.spread[0], rewards.square().mean().sqrt())


@each_script
def test_rewards_that_grow_do_not_inflate_what_the_critics_have_learned(name):
    flags = dict(env_id="toy_envs:Units-v0", learning_rate=1e-12, keep_checkpoints=True)
    folder = train(name, "run", dict(growth=1.1), **flags)
    inputs, values, units = torch.randn(7, 5), [], []
    for step in (32, 96):
        state = torch.load(folder / f"checkpoint_{step}.pt")["state"]
        agent, raw = load(name).load_agent(folder), []
        units.append(state["agent"]["reward_units.spread"])
        for role in ("agent", "target"):
            agent.load_state_dict(state[role])
            critics = [agent.critic] if name == "ddpg_replay" else agent.critics
            raw += [units[-1] * critic(inputs) for critic in critics]
        values.append(torch.cat(raw))
    assert units[1] > 5 * units[0]
    torch.testing.assert_close(values[1], values[0], rtol=1e-3, atol=1e-5)


def test_the_first_reward_after_only_zeros_leaves_the_critics_alone():
    units, layer = RunningUnits(1, centred=False), torch.nn.Linear(2, 1)
    before = layer(torch.ones(2))
    for reward in (0.0, 1e-9):
        units.track(np.full(3, reward), [layer])
    assert units.spread < 1e-9 and layer(torch.ones(2)) == before

"""A wild reading blinds no policy, a rare large reward is believed, and a wild one is survived."""

import functools
import itertools

import numpy as np
import pytest
import torch
from helpers import OFF_POLICY, SCRIPTS, final_return, load, raw_rows, saved, small, table, with_defaults

from common.stats import RewardScaler, RunningStats, RunningUnits

slow = pytest.mark.slow
NOISE = np.random.default_rng(0).normal(size=5000)


def fed(values, batch=1):
    stats = RunningStats((1,))
    for rows in np.reshape(values, (-1, batch, 1)):
        stats.update(rows)
    return stats


@pytest.mark.parametrize("batch", [1, 10, 200])
@pytest.mark.parametrize("places", [[0], [1], [4], [0, 1, 2], [50]], ids=str)
def test_the_first_scale_comes_from_the_bulk(places, batch):
    values = NOISE[:400].copy()
    values[places] = 1e9
    stats = fed(values, batch)
    assert (stats.mean, stats.std) == (pytest.approx(NOISE[:400].mean(), abs=0.02), pytest.approx(1, abs=0.05))


@pytest.mark.parametrize(("before", "gap"), [(20, 0), (20, 300), (1000, 0), (1000, 300)])
def test_a_constant_that_reads_wild_once_and_then_varies_gets_the_scale_of_that(before, gap):
    stats = fed([7] * before + [1e6] + [7] * gap + [*(7 + NOISE)])
    assert stats.std == pytest.approx((5000 / stats.count) ** 0.5, rel=0.05) and stats.mean == pytest.approx(7, abs=0.1)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_but_a_rare_signal_and_a_lasting_jump_keep_their_scale(size):
    for values in [size * (np.arange(2000) % 400 == 399), size * np.r_[[0] * 1000, 1 + 1e-4 * NOISE[:1000]]]:
        assert fed(values).std == pytest.approx(values.std(), rel=1e-3)


@pytest.mark.parametrize("at", [1, 2])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_wild_first_reading_sets_no_scale_and_takes_no_digits(name, at):
    agent = load(name).load_agent(small(name, "Echo", {"at": at}, episodes=0))
    assert 0.8 < np.ptp(agent.observe(np.array([[-0.5], [0.5]])).numpy()) / 2 < 1


@pytest.mark.parametrize("learning_starts", [0, 48])
@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_wild_first_reading_costs_the_buffer_no_row_and_no_digit(name, learning_starts):
    flags = dict(episodes=0, buffer_size=96, learning_starts=learning_starts)
    clean = raw_rows(small(name, "Echo", folder="clean", **flags))[:, [0, -2]]  # the observation and the next
    wild = raw_rows(small(name, "Echo", {"at": 1}, **flags))[:, [0, -2]]
    clean[0, 0] = 1e9
    assert wild.shape == (96, 2) and wild.allclose(clean, atol=1e-6)


LOGS = {
    "rests far from its start": np.r_[0, 300 + 1e-3 * NOISE[:150], 300 + 10 * NOISE[150:400]],
    "is stuck far from the task": np.full(41, 1e9),
}


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("name", ["td3_uncertainty", "ddpg_replay"])
def test_nor_is_a_row_of_a_log_lost(name, kind):
    readings, count = LOGS[kind], len(LOGS[kind]) - 1
    rows = np.c_[readings[:-1], np.zeros((count, 2)), readings[1:], np.zeros(count)]
    np.savetxt("log.txt", rows, header="o_0 a_0 r o2_0 d", comments="")
    stored = raw_rows(small(name, "Echo", prefill="log.txt", episodes=0, buffer_size=500))[:, [0, -2]]
    assert len(stored) == count + 96 and stored[:count].numpy() == pytest.approx(rows[:, [0, -2]], rel=1e-7, abs=1e-4)


@pytest.mark.parametrize(("steps", "error"), [(1, 1e-9), (3, 1e-4)], ids=["the same rows", "a copy's own rows"])
def test_an_origin_that_moves_late_takes_the_stored_rows_along(steps, error):
    readings = np.r_[[0] * 60, 300 + 1e-3 * NOISE[:30]][:, None]
    units, stored = RunningUnits(1), torch.zeros(0, 2)
    for now in range(len(readings) - steps):
        units.replace_wild_origin(readings[[now]], readings[[now + 1]], functools.partial(stored.split, 1, dim=1))
        stored = torch.cat([stored, torch.tensor(units.shift(readings[[now, now + steps]])).T])
        units.track(units.shift(readings[[now]]))
    wanted = np.c_[readings[:-steps], readings[steps:]]
    errors = np.abs(units.unshift(stored.numpy()) - wanted)
    assert units.origin == pytest.approx(300, abs=0.01) and errors.max() < 1e-4 and errors[wanted > 0].max() < error
    assert units.count == len(wanted) and units.unshift(units.mean.numpy()) == pytest.approx(wanted[:, 0].mean())


def test_but_an_origin_stays_for_a_large_offset_a_flag_and_a_signal_that_settles():
    steps, units = np.arange(90), RunningUnits(3)
    rows = np.c_[1.7e9 + NOISE[:90], steps > 0, 0.5**steps]
    for obs, next_obs in itertools.pairwise(rows[:, None]):
        units.replace_wild_origin(obs, next_obs, lambda: torch.zeros(2, 0, 3))
        units.track(units.shift(obs))
    assert units.origin.tolist() == rows[0].tolist()


def test_an_off_policy_reward_counts_in_full_at_once_and_alone_it_is_forgotten():
    units, critic = RunningUnits(1, centred=False), torch.nn.Linear(1, 1)
    units.update(np.ones(5000))
    units.track(np.array([-1e4]), [critic])
    assert units(torch.tensor(-1e4)) * units.spread == pytest.approx(-1e4) and units.spread > 140
    weight = critic.weight.item()
    for _ in range(12):
        units.track(np.ones(100), [critic])
    assert units.spread < 2 and abs(critic.weight.item() / weight) < 1.2  # what it had learned is not blown up


def test_so_it_is_on_policy_for_five_rollouts():
    scaler, ended = RewardScaler(1, 0.9), np.ones((100, 1), bool)
    scaler(NOISE[:100, None], ended)
    assert np.abs(scaler(np.r_[1e7, NOISE[:99]][:, None], ended)).max() == pytest.approx(200**0.5, rel=0.01)
    sizes = [scaler(NOISE[:100, None], ended).std() for _ in range(5)]
    assert max(sizes[:4]) < 1e-4 and 0.5 < sizes[4] < 1


@slow
@pytest.mark.parametrize("at", [1, 2])
@pytest.mark.parametrize(("name", "steps", "value"), [("ddpg_replay", 800, 1e9), ("ppo_kl", 16_384, 1e6)])
def test_a_run_learns_after_a_wild_first_reading(name, steps, value, at):
    assert final_return(with_defaults(name, "Echo", steps, {"at": at, "value": value})) > -0.4


@slow
@pytest.mark.parametrize("seed", [3, 4])
def test_a_goal_that_dwarfs_the_costs_is_walked_to_directly(seed):
    folder = with_defaults("ppo_kl", "Goal", 40_960, num_envs=16, seed=seed)
    assert table(folder / "episodes.tsv")["length"][-50:].mean() < 20
    assert max(saved(folder)["state"]["scaler"]["_extra_state"]["recent_vars"]) < 10


LOTTERIES = [("ppo_kl", 40_960, dict(num_envs=16)), ("ddpg_replay", 6000, dict(hidden_size=32))]


@slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("name", "steps", "flags"), LOTTERIES, ids=["on-policy", "off-policy"])
def test_a_rare_large_gain_or_loss_decides_the_action(name, steps, flags, sign, seed):
    agent = load(name).load_agent(with_defaults(name, "Lottery", steps, {"sign": sign}, seed=seed, episodes=0, **flags))
    assert sign * agent.act(np.linspace(-1, 1, 21)[:, None]).mean() > 0

"""The off-policy scripts' numbers stay right when the rewards' unit jumps, a log is loaded, or the actor saturates."""

import shutil

import numpy as np
import pytest
import torch
from helpers import WITH_UNITS, final_return, has, load, saved, scalars, spy, train

from common.stats import RunningUnits

each_script = pytest.mark.parametrize("name", WITH_UNITS)
BOOM = dict(env_id="quiet_envs:Boom-v0", hidden_size=16, batch_size=32, buffer_size=9999, gamma=0, learning_rate=5e-3)
BOOM |= dict(eval_every=0, checkpoint_every=0, snapshot_every=1000, log_experiences=False)


@pytest.mark.parametrize(("name", "unit"), list(zip(WITH_UNITS, [1e-20, 1e-6], strict=True)))
def test_no_sampled_reward_is_far_outside_its_unit(name, unit, monkeypatch):
    """The scale doubles at each step after the jump. Until it has caught up, rewards are bounded by √count."""
    batches = spy(monkeypatch, load(name), "normalize")
    flags = dict(num_envs=8, learning_starts=1000, total_timesteps=2000, updates_per_step=0.125)
    folder = train(name, "run", dict(unit=unit, quiet=150), **BOOM | flags)
    largest = [batch.rewards.abs().max() for _, batch in batches]
    assert 5 < max(largest) <= (2 * 2000) ** 0.5 and max(largest[-10:]) < 10
    assert scalars(folder)["losses/qf1_loss"][-1][1] < 10


@each_script
@pytest.mark.parametrize("other", [dict(offset=30, reward=40), dict(offset=-5, reward=1e-3)], ids=str)
def test_loading_a_log_changes_neither_the_values_nor_the_actions_of_a_loaded_agent(name, other):
    def values_and_actions(folder):
        agent = load(name).load_agent(folder)
        obs = np.float32([[1, 0.5, 12], [3, 0.1, 18]])
        critic = agent.critic if name == "ddpg_replay" else agent.critics[1]
        values = critic(torch.cat([agent.observe(obs), torch.zeros(2, 2)], 1)) * agent.reward_units.spread
        return values.detach(), torch.tensor(agent.act(obs))

    flags = dict(total_timesteps=600, learning_starts=596, num_envs=20, buffer_size=999, episodes=0, checkpoint_every=0)
    train(name, "source", **flags), train(name, "logged", other, **flags)
    more = dict(total_timesteps=2, learning_rate=1e-12, episodes=0)
    train(name, "run", init_from="source", prefill=shutil.copy("logged/experiences_log.txt", "log.txt"), **more)
    torch.testing.assert_close(values_and_actions("run"), values_and_actions("source"), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("level", "shift"), [(1e6, 2), (-3e4, 0.05)])
def test_the_mean_follows_a_shift_that_is_small_beside_it(level, shift):
    rows, units = np.full((200_000, 1), level), RunningUnits(1)
    rows[5000:] += shift
    for block in np.split(rows.astype(np.float32), 2000):
        units.track(block)
    assert units.mean.item() == pytest.approx(rows.mean(), abs=0.1 * shift)


@pytest.mark.parametrize(("name", "side"), [("td3_uncertainty", -1), ("ddpg_replay", 1), ("plain_td3", 1)])
def test_an_actor_returns_from_a_saturated_start(name, side, monkeypatch):
    boom = {flag: value for flag, value in BOOM.items() if has(name, flag)}
    start = train(name, "start", **boom | dict(total_timesteps=20)) / "checkpoint.pt"
    checkpoint = saved("start")
    checkpoint["state"]["agent"]["actor.network.4.bias" if name == "ddpg_replay" else "actor.4.bias"][0] = 12 * side
    torch.save(checkpoint, start)
    flags = boom | dict(init_from="start", num_envs=8, learning_rate=0.02)
    flags |= dict(total_timesteps=1600, updates_per_step=0.125) if name in WITH_UNITS else dict(total_timesteps=400)
    flags |= dict(entropy_coef=0) if name == "ddpg_replay" else {}  # which pulls too
    assert final_return(train(name, "run", **flags)) > 2
    monkeypatch.setattr(load(name), "saturation", lambda z: 0)
    assert final_return(train(name, "stuck", **flags)) < 1


def test_only_linear_layers_can_follow_the_unit():
    twins = torch.nn.ModuleDict({"q1": torch.nn.Linear(2, 1), "q2": torch.nn.Linear(2, 1)})
    for layers in ([twins], [load("ddpg_replay").mlp(2, 1, 4)]):
        with pytest.raises(TypeError, match="name the last layer of each critic"):
            RunningUnits(1, centred=False).track(np.ones(3), layers)


@each_script
@pytest.mark.parametrize("rate", [1, 0.3])
def test_updates_are_counted_however_many_rows_a_step_adds(name, rate):
    totals = np.cumsum([0, *np.random.default_rng(0).choice([0, 1, 1, 3], 300)]).tolist()
    args = load(name).Args(learning_starts=20, updates_per_step=rate)
    numbers = [n for pair in zip(totals, totals[1:], strict=False) for n in load(name).updates_earned(*pair, args)]
    assert numbers == list(range(int((totals[-1] - 20) * rate)))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("td3_uncertainty", dict(tracked_observations=3, track_every=0, log_covariance=False, steps_per_epoch=7)),
        ("ddpg_replay", dict(progress_memory=2, progress_every=2, snapshot_every=2, steps_per_epoch=7)),
    ],
)
def test_no_logging_flag_changes_a_weight(name, flags):
    folders = train(name, "usual"), train(name, "other", log_every=2, log_experiences=False, **flags)
    torch.testing.assert_close(*[saved(folder)["state"]["agent"] for folder in folders], atol=0, rtol=0)

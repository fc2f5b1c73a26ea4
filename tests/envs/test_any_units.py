"""A task in its own units, with long episodes or odd wrappers, gets the right policy or a refusal with the cause."""

import os

import numpy as np
import pytest
import torch
from helpers import (
    OFF_POLICY,
    SCRIPTS,
    WITH_UNITS,
    each_kind,
    each_script,
    final_return,
    load,
    play,
    raw_rows,
    resume,
    saved,
    table,
    tiny,
    train,
)
from torch.nn.utils import parameters_to_vector

from common import harness
from common.harness import TrainingError, UsageError

slow = pytest.mark.slow


def solve(name, case, steps, env=None, folder="run", **flags):
    """With the script's defaults."""
    flags = dict(env_kwargs=env or {}, total_timesteps=steps, episodes=50, compile=False, cuda=False, threads=1) | flags
    return load(name).train(load(name).Args(f"case_envs:{case}-v0", run_dir=folder, **flags))


def weights(name, folder):
    agent = load(name).load_agent(folder)
    return agent.genomes if name == "ga_eps" else parameters_to_vector(agent.parameters())


@each_script
def test_no_unit_of_observations_rewards_or_actions_changes_the_first_updates(name):
    def trained(folder, **env):
        flags = dict(total_timesteps=60 if name == "ga_eps" else 32, episodes=0, checkpoint_every=0)
        return weights(name, train(name, folder, env, env_id="case_envs:Mapped-v0", **flags))

    generator, expected = np.random.default_rng(SCRIPTS.index(name)), trained("ones")
    for number, exponents in enumerate([[-9] * 4, [9] * 4, *generator.uniform(-9, 9, (2, 4))]):
        scale, shift, reward, radius = (10.0 ** np.array(exponents)).tolist()
        found = trained(f"run{number}", scale=scale, shift=shift, reward=reward, radius=radius, middle=-30 * radius)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (trained("other", reward=-1) - expected).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("name", "case", "env", "steps", "least"),
    [
        ("trpo", "Design", {}, 16_384, 20.85),
        pytest.param("trpo", "Design", dict(base=-1000), 16_384, -999.15, marks=pytest.mark.ci),
        ("ga_eps", "Faint", {}, 8192, 0.9),
        ("ga_eps", "Deadline", {}, 4096, 3.9),
        pytest.param("trpo", "Thermostat", {}, 24_576, 0.9, marks=pytest.mark.ci),
        pytest.param("ppo_kl", "Design", {}, 32_768, 20.85, marks=slow),
        pytest.param("ppo_kwng", "Design", {}, 32_768, 20.85, marks=slow),
        pytest.param("plain_ppo", "Design", {}, 32_768, 20.85, marks=slow),
        pytest.param("ppo_kl", "Faint", {}, 16_384, 0.9, marks=slow),
        pytest.param("trpo", "Faint", {}, 24_576, 0.9, marks=slow),
        pytest.param("ppo_kl", "Deadline", {}, 16_384, 3.9, marks=slow),
    ],
    ids=str,
)
def test_the_defaults_solve_it(name, case, env, steps, least):
    assert final_return(solve(name, case, steps, env)) >= least


@pytest.mark.parametrize(("case", "best"), [("Haste", 0), pytest.param("Crevasse", 1, marks=slow)])
@pytest.mark.ci
def test_a_rare_large_reward_decides_the_action(case, best):
    agent = load("ppo_kl").load_agent(solve("ppo_kl", case, 65_536, episodes=0))
    assert np.mean(agent.act(np.arange(4)[:, None] / 4) == best) > 0.5


def test_each_dimension_with_two_bounds_is_stretched_and_one_with_a_far_bound_starts_there():
    sizes = harness.Sizes((1,), 4, low=(10, 1000, -np.inf, -100), high=(30, np.inf, np.inf, 100))
    assert sizes.stretch(np.array([[0.5] * 4, [-1] * 4])).tolist() == [[25, 1000.5, 0.5, 50], [10, 999, -1, -100]]


@pytest.mark.parametrize(
    "name", ["ddpg_replay", *(pytest.param(n, marks=slow) for n in ("td3_uncertainty", "plain_td3"))]
)
@pytest.mark.ci
def test_neither_the_saturation_penalty_nor_the_entropy_bonus_moves_the_best_action(name):
    agent = load(name).load_agent(
        solve(name, "Bowl", 4000, dict(base=10), learning_starts=1000, hidden_size=64, episodes=0)
    )
    left, right = agent.act([[-0.8], [0.8]])[:, 0]
    assert (right - left) / 2 == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_saturation_penalty_leaves_unsaturated_actions_alone(name):
    assert load(name).saturation(torch.tensor([-0.98, 0, 0.8, 0.98]).atanh()) == 0
    assert load(name).saturation(torch.tensor([-4.5, 0])) == 2


@pytest.mark.parametrize("name", WITH_UNITS)
def test_unix_times_keep_their_digits_in_the_buffer_the_log_and_a_prefill(name):
    flags = dict(env=dict(shift=1.7e9), env_id="case_envs:Mapped-v0", buffer_size=99, total_timesteps=32)
    logged = table(train(name, "run", **flags) / "experiences_log.txt")["o_0"] - 1.7e9
    assert 0.3 < logged.std() < 1
    for folder in ("run", train(name, "again", prefill="run/experiences_log.txt", **flags)):
        np.testing.assert_allclose(raw_rows(folder)[:32, 0] - 1.7e9, logged, atol=1e-6)


@pytest.mark.parametrize("name", ["trpo", "ddpg_replay"])
def test_such_a_policy_is_exported_for_float64(name, capsys):
    play(name, train(name, "run", dict(shift=1.7e9), env_id="case_envs:Mapped-v0"), export="policy.pt2")
    obs = 1.7e9 + np.array([[0.5, -0.2, 0.1], [-0.5, 0.7, 0.1]])
    actions = torch.export.load("policy.pt2").module()(torch.tensor(obs))
    np.testing.assert_allclose(actions, load(name).load_agent("run").act(obs), atol=1e-6)
    assert "float64" in capsys.readouterr().err and (actions[0] != actions[1]).all()


def test_a_range_of_actions_that_float32_cannot_resolve_is_played_in_float64_or_refused():
    flags = dict(env=dict(middle=2.4e9, radius=10), env_id="case_envs:Mapped-v0")
    torch.testing.assert_close(
        *(
            weights("plain_td3", train("plain_td3", f"run{n}", **flags | more))
            for n, more in enumerate([{}, dict(env={})])
        ),
        atol=1e-4,
        rtol=0,
    )
    with pytest.raises(UsageError, match="action 0 beside its offset.*RescaleAction"):
        train("ddpg_replay", "run", **flags)


def test_a_grid_of_0_and_1_is_learned():
    flags = dict(num_envs=8, num_steps=16, num_minibatches=2, update_epochs=4, gamma=0.5)
    assert final_return(solve("ppo_kl", "Dot", 2560, **flags)) > 3.8


def test_each_channel_is_scaled_by_its_own_bound(monkeypatch):
    high = np.broadcast_to(np.uint8([1, 10, 255]), (36, 40, 3))
    monkeypatch.setitem(
        load("toy_envs").OBSERVATIONS, "image", lambda: load("gymnasium").spaces.Box(0 * high, high, dtype=np.uint8)
    )
    sizes = harness.make_env(harness.RunArgs("toy_envs:Toy-v0", '{"obs": "image"}'), images=True).sizes
    assert sizes.pixels(torch.ones(1, 3, 1, 1, dtype=torch.uint8)).flatten().tolist() == pytest.approx(
        [1, 0.1, 1 / 255]
    )


@pytest.mark.parametrize(
    ("env_id", "env", "cause"),
    [
        ("case_envs:Depth-v0", {}, "declared as uint8, but are uint16 from (800|3000)"),
        ("quiet_envs:Camera-v0", dict(dtype="int64", white=-3), "are int64 from -3 to 0"),
        ("case_envs:Clipped-v0", {}, "wrapper ClipAction"),
        ("case_envs:OwnObsNormaliser-v0", {}, "wrapper NormalizeObservation"),
        ("case_envs:OwnRewardNormaliser-v0", {}, "wrapper NormalizeReward"),
        ("case_envs:Buried-v0", {}, "wrapper NormalizeReward"),
    ],
)
def test_what_would_train_blind_is_refused(env_id, env, cause):
    with pytest.raises(UsageError, match=cause):
        train("ppo_kl", "run", env, env_id=env_id)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("env_id", "env", "total"),
    [("case_envs:Year-v0", {}, -35_040), ("toy_envs:Toy-v0", dict(length=10_001, reward=1), 10_001)],
)
def test_an_episode_that_ends_by_itself_is_not_cut(env_id, env, total):
    with harness.make_env(harness.RunArgs(env_id, load("json").dumps(env))) as plain:
        plain.reset(seed=0)
        steps = [plain.step(np.zeros(plain.sizes.act_dim)) for _ in range(abs(total))]
    assert (
        sum(step[1] for step in steps) == total and [step[2] or step[3] for step in steps].index(True) == abs(total) - 1
    )


@each_kind
def test_an_endless_episode_stops_the_run_and_the_resume_takes_a_limit(name, monkeypatch):
    monkeypatch.setattr("common.harness.envs.plain.LONGEST_EPISODE", 20)
    with pytest.raises(TrainingError, match="has passed 20 steps: give --max-episode-steps"):
        train(name, "run", {"length": None, "reward": 1}, eval_every=0, checkpoint_every=0)
    assert name == "ga_eps" or 32 <= saved("run")["step"] <= 40
    flags = tiny(name, {"length": None, "reward": 1}) if name == "ga_eps" else {}  # which has not got to its folder
    assert final_return(resume(name, "run", max_episode_steps=11, **flags)) == 11


@pytest.mark.parametrize(
    ("env_id", "limit"), [("case_envs:Memory-v0", 500), ("case_envs:Memory-v0", 7), ("Pendulum-v1", 201)]
)
def test_the_users_time_limit_replaces_an_inner_one(env_id, limit):
    with harness.make_env(harness.RunArgs(env_id, max_episode_steps=limit)) as env:
        env.reset(seed=0)
        assert [env.step(np.zeros(1))[3] for _ in range(limit)].index(True) == limit - 1


@pytest.fixture(scope="module")
def cue(tmp_path_factory):
    return solve("ppo_kl", "Cue", 8192, folder=str(tmp_path_factory.mktemp("cue")))


@pytest.mark.parametrize("unit", [1, 1e-3, 1e4])
def test_a_warm_start_in_other_units_has_its_skill_at_once(cue, unit, capsys):
    folder = solve("ppo_kl", "Cue", 2048, dict(unit=unit), init_from=str(cue))
    assert table(folder / "eval.tsv")["mean_return"].min() > 3.7
    assert unit != 1 or "own statistics" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["trpo", "ddpg_replay"])
def test_a_warm_start_on_far_smaller_rewards_scales_them_anew(name):
    train(name, "source", {"reward": 5})
    state = saved(train(name, "run", {"reward": 5e-7}, init_from="source"))["state"]
    scale = (
        state["scaler"]["stats._extra_state"]["var"].sqrt() if name == "trpo" else state["agent"]["reward_units.spread"]
    )
    assert 1e-7 < scale < 1e-6


@pytest.mark.parametrize(("reward", "shown", "played"), [(1e-7, "5e-07", "5e-07"), (712.34, "3,561.7", "3561.70")])
def test_scores_are_printed_with_their_digits(reward, shown, played, capsys):
    play("trpo", train("trpo", "run", {"reward": reward}), episodes=1)
    out, err = capsys.readouterr()
    assert f"evaluation return {shown} " in err and f"return={played} " in out and f"mean_return={played} " in out

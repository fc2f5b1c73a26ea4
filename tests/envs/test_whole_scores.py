"""A score is of the task that was learned, in whole episodes, and an evaluation loses nothing of the user's."""

import collections
import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import small_envs
import torch
from helpers import (
    SCRIPTS,
    assert_same_run,
    each_kind,
    each_script,
    final_return,
    load,
    play,
    resume,
    saved,
    small,
    stored_run,
    table,
    train,
    with_defaults,
)

from common.harness import TrainingError, UsageError

CUT = "An episode was cut at"


# ---- Where an episode is cut


@each_kind
def test_a_longer_episode_than_any_in_training_is_played_whole(name, capsys):
    assert play(name, small(name, "Days"), env_kwargs={"hours": 720}, episodes=1) == [720]
    assert CUT not in capsys.readouterr().err


def test_a_policy_that_lasts_only_without_its_noise_gets_its_whole_return():
    folder = small("ppo_kl", "Ledge", episodes=1)
    assert table(folder / "episodes.tsv")["length"].max() < 20
    assert final_return(folder) == 1000 and table(folder / "eval.tsv")["cut"].tolist() == [0]


def test_an_endless_task_ends_with_one_cut_episode_that_is_marked_every_time(floor_of_30, capsys):
    evaluations = table(small("plain_ppo", "Days", {"hours": 0}, episodes=10) / "eval.tsv")
    assert [evaluations[column].tolist() for column in ("mean_return", "episodes", "cut")] == [[96], [1], [1]]
    assert f"{CUT} 96 steps" in capsys.readouterr().err
    for _ in range(2):
        assert play("plain_ppo", "run") == [96]
        out, err = capsys.readouterr()
        assert "length=96 cut=1" in out and CUT in err


@pytest.fixture
def floor_of_30(monkeypatch):
    monkeypatch.setattr("common.harness.flags.Known.step_cap", 30)


@pytest.mark.parametrize(("name", "cut"), [(name, 32 if name == "ga_eps" else 48) for name in SCRIPTS])
def test_the_cut_is_the_budget_of_one_copy_in_every_evaluation_and_in_play(name, cut, floor_of_30):
    folder = small(name, "Days", {"hours": 0}, num_envs=2, eval_every=32)
    assert set(table(folder / "eval.tsv")["mean_return"]) == {cut} and saved(folder)["step"] == 96
    assert play(name, folder) == play(name, folder / "best.pt") == [cut]
    assert not saved(folder).keys() & {"longest", "step_cap"}


def test_after_a_warm_start_the_best_policy_is_not_the_first_for_its_longer_cut(floor_of_30):
    small("trpo", "Ledge", {"hours": 0}, "source", episodes=0)
    folder = small("trpo", "Ledge", {"hours": 0}, init_from="source")
    assert table(folder / "eval.tsv")["mean_return"].tolist() == [96, 96]
    assert torch.load(folder / "best.pt")["step"] == 96


def test_an_episode_with_a_time_limit_is_never_cut_sooner(floor_of_30):
    assert final_return(small("ppo_kl", "Days", {"hours": 0}, max_episode_steps=999)) == 999


@pytest.mark.ci
def test_cliff_walking_ends_though_no_training_episode_has():
    name = "CliffWalking-v1" if "CliffWalking-v1" in gym.registry else "CliffWalking-v0"
    folder = train("ppo_kl", "run", env_id=name, eval_every=0, episodes=10)
    assert final_return(folder) <= -10_000 and table(folder / "eval.tsv")["episodes"].tolist() == [1]


def test_a_stored_run_is_played_under_its_own_cut_but_not_on_another_task(floor_of_30, capsys):
    folder = stored_run("ppo_kl.cut", "run", "b19a16a")
    assert play("ppo_kl", folder, episodes=2) == [-110, -110] and CUT in capsys.readouterr().err
    assert play("ppo_kl", "run/best.pt", episodes=2) == [-60, -60]
    cuts = table(resume("ppo_kl", folder, total_timesteps=160) / "eval.tsv")["cut"]
    np.testing.assert_equal(cuts, [np.nan, np.nan, np.nan, 1, 1])
    assert play("ppo_kl", "run/best.pt", episodes=2) == [-60, -60]
    other = dict(env_id="small_envs:small/Walk-v0", max_episode_steps=0)
    assert load("common.harness").resolve(load("ppo_kl").Args(play="run", **other), "ppo_kl").known.step_cap == 80


# ---- One copy


@each_script
def test_the_final_evaluation_plays_on_the_trainings_copy_and_play_makes_one(name):
    steps = saved(small(name, "Monitored"))["step"]
    assert small_envs.COUNT["copies"] == 1 and len(Path("monitor.csv").read_text().split()) >= steps + 2 * 20
    assert np.mean(play(name, "run", episodes=2)) == final_return("run") and small_envs.COUNT["copies"] == 2
    small(name, "Monitored", folder="next", init_from="run")
    assert small_envs.COUNT["copies"] == 1


@each_kind
def test_every_evaluation_has_the_task_that_the_constructor_drew_for_training(name):
    folder = small(name, "Drawn", eval_every=32, seed=3)
    (pay,) = set(table(folder / "episodes.tsv")["return"])
    assert set(table(folder / "eval.tsv")["mean_return"]) == {pay}
    assert play(name, folder, episodes=1) == play(name, folder, episodes=1, seed=100) == [pay]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["Drawn", "Monitored", "Calendar"])
def test_so_it_is_with_the_one_copy_in_a_worker(case):
    in_a_worker = small("trpo", case, vector="async")
    assert case != "Monitored" or len(Path("monitor.csv").read_text().split()) == 96 + 2 * 20
    assert_same_run(in_a_worker, small("trpo", case, folder="here"))


def test_a_perfect_policy_on_a_drawn_task_is_reported_as_perfect():
    flags = dict(num_steps=128, update_epochs=4, learning_rate=0.03, total_timesteps=1024, gamma=0)
    assert final_return(small("ppo_kl", "Stations", **flags)) == pytest.approx(1)
    assert play("ppo_kl", "run", episodes=1) == pytest.approx([1])


@each_kind
def test_a_copy_with_a_state_goes_back_to_its_first_for_the_evaluation(name):
    assert final_return(small(name, "Calendar")) == np.mean(play(name, "run", episodes=2)) == 1.5
    days = table(resume(name, "run", total_timesteps=128) / "episodes.tsv")["return"]
    assert days.tolist() == list(range(1, len(days) + 1)) and final_return("run") == 1.5


def test_an_environment_that_a_script_makes_for_itself_is_never_the_trainings(monkeypatch):
    trpo, collect = load("trpo"), load("trpo").collect

    def collect_and_look(agent, envs, scaler, args):
        with trpo.harness.make_env(args) as own:
            own.reset(), own.step(np.zeros(1))
        return collect(agent, envs, scaler, args)

    plain = small("trpo", "Calendar", folder="plain")
    monkeypatch.setattr(trpo, "collect", collect_and_look)
    assert_same_run(small("trpo", "Calendar"), plain)


def test_a_copy_that_renders_is_never_trained_on_nor_open_beside_the_trainings(monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    small("trpo", "Walk", folder="source")
    events, step = [], small_envs.Walk.step
    monkeypatch.setattr(small_envs.Walk, "metadata", {"render_modes": ["rgb_array"]})
    monkeypatch.setattr(small_envs.Walk, "close", lambda env: events.append("closed"))
    monkeypatch.setattr(small_envs.Walk, "step", lambda env, move: events.append(env.render_mode) or step(env, move))
    small("trpo", "Walk", init_from="source", capture_video=True, episodes=1)
    phases = [event for event, _ in itertools.groupby(events)]
    assert phases == ["closed", *[None, "closed", "rgb_array", "closed"] * 2]


# ---- An environment's own state


@each_kind
def test_numpys_numbers_come_back_as_they_were(name):
    small(name, "Memory", total_timesteps=144 if name == "ga_eps" else 48)
    assert saved(resume(name, "run", total_timesteps=288))["step"] > 200  # the environment asserts their types


ODD = {"defaultdict": collections.defaultdict(int), "set": {1}, "<U1": np.array(["a"])}
ODD["datetime64"] = np.array(["2027-01-01"], "datetime64[D]")


@pytest.mark.parametrize("kind", ODD)
def test_a_state_that_would_come_back_changed_is_refused_by_name_at_its_first_reset(kind, monkeypatch):
    monkeypatch.setattr(small_envs.Memory, "EXTRA", {"odd": [ODD[kind]]})
    with pytest.raises(TrainingError, match=rf"cannot save .*state\['odd'\]\[0\] as .*{kind}"):
        small("trpo", "Memory")
    assert not Path("run").exists()


# ---- Acting


def play_by_hand(name, env_id, **kwargs):
    """The loop that every tutorial ends with."""
    agent, env = load(name).load_agent("run"), gym.make(env_id, disable_env_checker=True, **kwargs)
    obs, _ = env.reset(seed=0)
    for stochastic in (False, True, True):
        action = agent.act(obs, stochastic)
        assert action in env.action_space
        obs, *_ = env.step(action)
    return agent


@pytest.mark.parametrize("name", ["ppo_kl", "trpo", "ga_eps"])
def test_a_discrete_action_is_a_number(name):
    small(name, "Walk")
    assert isinstance(play_by_hand(name, "small/Walk-v0").act(np.float32([2])), np.integer)


SPACES = [(name, "matrix") for name in SCRIPTS] + [("trpo", act) for act in ("discrete", "dials", "float64")]


@pytest.mark.parametrize(("name", "act"), SPACES)
def test_act_gives_an_action_of_the_space(name, act):
    train(name, "run", {"act": act}, total_timesteps=32)
    agent = play_by_hand(name, "Toy-v0", act=act)
    if name == "trpo":
        play(name, "run", export="policy.pt2")
        obs = np.float32(np.random.default_rng(0).normal(0, 50, (9, 3)))
        exported = torch.export.load("policy.pt2").module()(torch.tensor(obs)).numpy()
        np.testing.assert_allclose(exported, agent.act(obs), atol=1e-6)
        assert all(action in gym.make("Toy-v0", act=act).action_space for action in exported)


@pytest.mark.parametrize("name", ["ppo_kwng", "ppo_kl", "trpo", "plain_ppo"])
def test_a_mean_beyond_the_bounds_is_clipped(name):
    agent = load(name).load_agent(small(name, "Throttle", total_timesteps=16))
    agent.actor[4].bias.data += 5
    assert agent.act(np.float32([0.5])).tolist() == [1]


def test_a_stored_policy_still_counts_its_choices_from_0():
    agent = load("trpo").load_agent(stored_run("trpo.offset", "run", "b19a16a"))
    agent.actor[4].bias.data[0] += 99
    assert agent.act(np.zeros(3)) == 0


# ---- Messages


def test_an_id_that_its_module_does_not_register_names_the_cure():
    with pytest.raises(UsageError, match=r'gymnasium.register\("Walk", YourClass\)'):
        train("trpo", "run", env_id="small_envs:Walk")


def test_an_environment_that_draws_without_saying_so_names_the_cure():
    pytest.importorskip("imageio_ffmpeg")
    with pytest.raises(UsageError, match=r'"rgb_array" in metadata\["render_modes"\]: add it'):
        small("trpo", "Walk", capture_video=True)


def test_episodes_that_cannot_be_repeated_name_state_dict(capsys):
    resume("trpo", train("trpo", "run", {"seeded": False}), total_timesteps=112)
    assert "needs a `state_dict`" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo_kl", "trpo"])
def test_with_the_defaults_a_ledge_is_worth_1000(name):
    assert final_return(with_defaults(name, "Ledge", 4096)) == 1000

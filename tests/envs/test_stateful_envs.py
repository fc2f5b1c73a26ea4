"""An environment with a life of its own is learned, scored and saved rightly."""

import asyncio
import os
import signal
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import stateful_envs as envs
from helpers import (
    OFF_POLICY,
    ON_POLICY,
    SCRIPTS,
    TINY,
    Crash,
    assert_same_run,
    at_step,
    crash,
    each_kind,
    each_script,
    final_return,
    load,
    play,
    resume,
    saved,
    scalars,
    table,
    train,
)

from common import harness
from common.harness import TrainingError, UsageError

slow = pytest.mark.slow


def defaults(name, case, steps, env=None, folder="run", **flags):
    flags = dict(env_kwargs=env or {}, total_timesteps=steps, compile=False, cuda=False, run_dir=folder) | flags
    return load(name).train(load(name).Args(f"stateful_envs:{case}-v0", **flags))


def small(name, case, env=None, folder="run", **flags):
    return train(name, folder, env, env_id=f"stateful_envs:{case}-v0", **flags)


def alone(name, case, env=None, folder="run", **flags):
    """A tiny run with the default number of copies, and of evaluations."""
    sizes = {flag: value for flag, value in TINY[name].items() if flag != "num_envs"}
    return defaults(name, case, 96, env, folder, **sizes | flags)


# ---- One copy


@each_script
def test_a_users_environment_gets_one_copy_and_a_rollout_keeps_its_size(name):
    args_class = load(name).Args
    mine = harness.resolve(args_class("stateful_envs:Echo-v0"), name)
    assert (mine.num_envs, mine.eval_every, getattr(mine, "num_steps", 2048)) == (1, 0, 2048)
    asked = harness.resolve(args_class("stateful_envs:Echo-v0", num_envs=16), name)
    assert (asked.num_envs, asked.eval_every, getattr(asked, "num_steps", 128)) == (16, 100_000, 128)
    for env_id in ("Pendulum-v1", "Hopper", "phys2d/Pendulum-v0"):
        stock = harness.resolve(args_class(env_id), name)
        assert (stock.num_envs, stock.eval_every) == (args_class.num_envs, 100_000)


def test_what_is_given_holds_with_one_copy_and_a_factory_is_a_users_environment():
    args = harness.resolve(load("trpo").Args("case_envs:Memory-v0", num_steps=64, eval_every=5), "trpo")
    assert (args.num_envs, args.num_steps, args.eval_every) == (1, 64, 5)


@each_script
def test_by_default_two_copies_are_never_open_even_in_a_warm_start(name, monkeypatch, capsys):
    monkeypatch.setattr(envs.Port, "taken", False)
    score = final_return(alone(name, "Port"))
    assert np.mean(play(name, "run")) == score and "--num-envs 16 is faster" in capsys.readouterr().err
    assert len(table(alone(name, "Port", folder="next", init_from="run") / "eval.tsv")["step"]) == 2


@pytest.mark.parametrize("name", ["trpo", "ga_eps"])
def test_copies_that_share_an_engine_train_as_independent_ones_do(name):
    assert_same_run(*(alone(name, "OneEngine", {"plain": plain}, f"{plain}") for plain in (False, True)))


@slow
@pytest.mark.parametrize(("case", "episodes", "least"), [("Days", 365, 0.9), ("Seasons", 1, 0.9)])
def test_a_data_set_is_learned_over_the_whole_year(case, episodes, least):
    assert np.mean(play("ppo_kl", defaults("ppo_kl", case, 40_000, episodes=1), episodes=episodes)) > least


def test_one_copy_reads_through_its_data_in_order():
    defaults("trpo", "Days", 4096, episodes=0)
    assert saved("run")["state"]["agent"]["obs_stats._extra_state"]["mean"] > 10  # 16 copies would stay near 0 °C


# ---- Evaluations


@each_kind
def test_a_run_is_saved_before_it_evaluates(name, monkeypatch):
    monkeypatch.setattr("common.harness.runs.run.evaluate", lambda *_: crash())
    with pytest.raises(Crash):
        train(name, "run", checkpoint_every=0)
    assert saved("run")["step"] >= 32 and saved("run")["unevaluated"]


# ---- Arguments from Python


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"prices": {1: 5.0}}, r"env_kwargs\['prices'\] is a dict with keys that are not text"),
        ({"goal": (2, 1)}, r"env_kwargs\['goal'\] is a tuple"),
        ({"data": [{"rows": np.ones(3)}]}, r"\['rows'\] is a ndarray.*register a factory"),
        ({"data": {1, 2}}, "is a set"),
    ],
    ids=str,
)
def test_an_argument_that_json_would_change_is_refused(env, cause):
    with pytest.raises(UsageError, match=cause):
        defaults("ppo_kl", "Prices", 2048, env)


def test_numpys_numbers_and_paths_are_taken():
    kwargs = {"data": [np.float32(0.5), np.int64(3), np.True_, Path("prices.csv")]}
    args = harness.resolve(load("trpo").Args(env_kwargs=kwargs, seed=np.int64(7), gamma=np.float32(0.5)), "trpo")
    assert (args.env_kwargs, repr(args.seed), repr(args.gamma)) == (
        '{"data": [0.5, 3, true, "prices.csv"]}',
        "7",
        "0.5",
    )


# ---- The current folder, and the global generators


@pytest.mark.parametrize(
    ("name", "when"), [(name, "stepped") for name in SCRIPTS] + [("ga_eps", "made"), ("trpo", "made")]
)
def test_a_simulator_that_changes_the_current_folder_moves_no_file(name, when, tmp_path):
    small(name, "Wanderer", {"when": when, "folder": str(tmp_path / "sim")})
    play(name, "run", save_trajectories="played.npz")
    assert Path.cwd() == tmp_path and sorted(os.listdir()) == ["played.npz", "run", "sim"] and not os.listdir("sim")


def test_a_simulator_keeps_the_folder_that_it_went_to_and_may_delete_it(tmp_path):
    small("trpo", "Scratch", vector="workers", env_workers=1)
    assert Path.cwd() == tmp_path and os.listdir() == ["run"]


@each_kind
@pytest.mark.parametrize("case", ["GlobalDraws", "Shuffled"])
def test_with_global_generators_play_repeats_the_final_score(name, case):
    assert final_return(small(name, case)) == np.mean(play(name, "run", episodes=2))


def test_with_global_generators_an_episodes_start_does_not_depend_on_the_one_before():
    small("trpo", "GlobalDraws")
    starts = []
    for limit in (1, 3):
        play("trpo", "run", episodes=3, max_episode_steps=limit, save_trajectories=f"{limit}.npz")
        starts.append(np.load(f"{limit}.npz")["observations"][::limit, 0].tolist())
    assert starts[0] == starts[1] and len(set(starts[0])) == 3


# ---- An environment's own state


@each_script
def test_a_curriculum_keeps_its_level_and_a_resume_is_exact(name):
    flags = dict(env={"start": 44}, log_info="level", eval_every=0) | ({"num_envs": 1} if name == "ga_eps" else {})
    with pytest.raises(ZeroDivisionError):
        at_step(75, lambda: 1 / 0)
        small(name, "SavedLessons", **flags)
    resume(name, "run")
    assert scalars("run")["info/level"][-1][1] == 1
    if name not in OFF_POLICY:  # whose resume knows no loss from before it, and so logs fewer
        assert_same_run("run", small(name, "SavedLessons", folder="whole", **flags))


@pytest.mark.parametrize("vector", ["sync", "workers"])
def test_a_wrappers_state_is_saved_too_and_its_arrays_come_back_as_arrays(vector):
    flags = dict(vector=vector, eval_every=0) | ({"env_workers": 2} if vector == "workers" else {})
    small("ddpg_replay", "Counted", total_timesteps=44, **flags)
    counts = table(resume("ddpg_replay", "run", total_timesteps=96) / "experiences_log.txt")["r"]
    assert counts[::2].tolist() == list(range(1, 49))


def test_a_state_that_cannot_be_saved_is_refused_before_any_training(monkeypatch):
    monkeypatch.setattr(envs.SavedLessons, "state_dict", lambda _: {"handle": object()})
    with pytest.raises(TrainingError, match=r"cannot save .*state\[.handle.\] as object"):
        small("trpo", "SavedLessons")
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["trpo", "ddpg_replay"])
@pytest.mark.parametrize("stored_start", [True, False])
def test_a_resume_repeats_no_action_on_a_robot(name, stored_start):
    checkpoint = saved(train(name, "run", {"seeded": False, "length": 50}, episodes=0))
    if not stored_start:  # as in an earlier release
        del checkpoint["state"]["envs"]["first_obs"]
        checkpoint["format"] = 2
        load("torch").save(checkpoint, "run/checkpoint.pt")
    moves = []
    load("toy_envs").hooks["step"] = lambda: moves.append(1)
    resume(name, "run", total_timesteps=112)
    assert len(moves) == 16


# ---- Signals and failures


@pytest.mark.parametrize("name", [*ON_POLICY, "ga_eps"])
def test_a_signal_is_obeyed_between_steps(name):
    later = []

    def terminate():
        load("toy_envs").hooks["step"] = lambda: later.append(1)
        signal.raise_signal(signal.SIGTERM)

    at_step(24, terminate)
    with pytest.raises(SystemExit):
        train(name, "run", checkpoint_every=0)
    assert not later and saved("run")["step"] in (15, 16)


def cancel():
    raise asyncio.CancelledError


@each_kind
@pytest.mark.parametrize("give_up", [sys.exit, cancel])
@pytest.mark.parametrize("in_evaluation", [False, True])
def test_an_environment_that_exits_fails_the_run_which_is_saved(name, give_up, in_evaluation, monkeypatch):
    real = load("common.harness.runs.run").evaluate
    if in_evaluation:
        monkeypatch.setattr("common.harness.runs.run.evaluate", lambda *args: (at_step(2, give_up), real(*args)))
    else:
        at_step(29, give_up)
    with pytest.raises(TrainingError, match="the environment has given up"):
        train(name, "run", checkpoint_every=0)
    assert saved("run")["step"] >= (32 if in_evaluation else 15)


def test_an_environment_that_exits_as_it_is_made_gives_status_1(monkeypatch):
    monkeypatch.setattr(envs.Echo, "__init__", lambda _: sys.exit())
    monkeypatch.setattr(sys, "argv", ["trpo.py", "--env-id", "stateful_envs:Echo-v0"])
    with pytest.raises(SystemExit, match="1"):
        harness.main(load("trpo").Args, load("trpo").train, None, None)


@each_script
def test_a_terminal_observation_that_has_blown_up_harms_nothing(name):
    rewards = table(small(name, "BlowUp", {"edge": 0.3}) / "episodes.tsv")["return"]
    assert rewards.min() < 0 and np.isfinite(final_return("run"))


@pytest.mark.parametrize("value", ["inf", "1e300"])
def test_a_log_with_such_an_observation_can_be_trained_from(value):
    small("ddpg_replay", "BlowUp", {"edge": 0.3, "value": value})
    again = small("ddpg_replay", "BlowUp", {"edge": 0.3, "value": value}, "again", prefill="run/experiences_log.txt")
    assert saved(again)["state"]["buffer"]["added"] == 192


@each_kind
def test_a_seed_that_is_refused_is_named_with_the_cure(name):
    with pytest.raises(UsageError, match=r"refuses the seed \d+ \(there is no scenario \d+.*seed % count"):
        small(name, "Scenarios")


def test_a_reset_that_fails_whatever_the_seed_keeps_its_own_error(monkeypatch):
    monkeypatch.setattr(envs.Echo, "draw", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        small("trpo", "Echo")


@pytest.mark.parametrize("env_id", ["stateful_envs:Legacy-v1", "old/Legacy-v1"])
def test_an_id_that_the_old_gym_may_have_is_refused_with_its_name(env_id, monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", types.ModuleType("gym"))
    with pytest.raises(UsageError, match="old `gym` package"):
        train("trpo", "run", env_id=env_id)


# ---- Budgets and outliers


@slow
@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_budget_of_3000_steps_is_enough_for_echo(name):
    assert final_return(defaults(name, "Echo", 3000, episodes=50)) > 0.87


GLITCHES = [dict(kind="observation", size=1e6), dict(kind="reward", size=-1e6), dict(kind="jitter", size=1e-12)]


@pytest.mark.parametrize("glitch", GLITCHES, ids=str)
@pytest.mark.parametrize("name", SCRIPTS)
def test_one_wild_reading_sets_no_scale(name, glitch, monkeypatch):
    def scales(env, folder):
        monkeypatch.setattr(envs.Glitch, "steps", 0)
        state = saved(small(name, "Glitch", env | {"at": 41}, folder, episodes=0))["state"]
        if name in OFF_POLICY:
            lasting = state["agent"]["reward_units.moments._extra_state"]["var"].sqrt()  # once it is forgotten
            return [*state["agent"]["obs_units.spread"], *lasting]
        variances = [state["agent"]["obs_stats._extra_state"]["var"]]
        variances += [state["scaler"]["stats._extra_state"]["var"]] if "scaler" in state else []
        return np.hstack(variances) ** 0.5

    np.testing.assert_allclose(scales(glitch, "run"), scales({}, "plain"), rtol=3)


@slow
@pytest.mark.parametrize("glitch", GLITCHES, ids=str)
@pytest.mark.parametrize(
    ("name", "steps", "at", "least"),
    [("ppo_kl", 24_576, 501, 0.85), ("ppo_kl", 24_576, 3001, 0.85), ("ddpg_replay", 3000, 701, 0.9)]
    + [("ga_eps", 10_000, 701, 0.95)],
)
def test_a_run_learns_through_a_wild_reading(name, steps, at, least, glitch, monkeypatch):
    monkeypatch.setattr(envs.Glitch, "steps", 0)
    assert final_return(defaults(name, "Glitch", steps, glitch | {"at": at}, episodes=50)) > least

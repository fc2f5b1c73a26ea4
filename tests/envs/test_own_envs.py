"""A researcher's own environment: its contract, its spaces, its `info`, and other people's packages."""

import contextlib
import itertools
import json
import os
from types import SimpleNamespace

import awkward_envs
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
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

AWKWARD = "awkward_envs:Awkward-v0"


def make(env_id, images=True, raw_frames=False, **kwargs):
    return harness.make_env(harness.RunArgs(env_id, json.dumps(kwargs), raw_frames=raw_frames), images)


BREACHES = [
    (dict(breach="four"), r"must return \(observation, reward, terminated, truncated, info\).*gave a tuple of 4"),
    (dict(breach="nothing"), r"from step\(\), but gave None"),
    (dict(breach="bare"), r"must return \(observation, info\) from reset\(\), but gave an array of shape \(3,\)"),
    (dict(breach="wide"), r"declared observations in Box\(-1.0, 1.0, \(3,\), float32\).*shape \(5,\)"),
    (dict(breach="text"), "but gave 'left'"),
    (dict(breach="low", obs="discrete"), r"Discrete\(4, start=2\), but gave 1"),
    (dict(breach="high", obs="discrete"), r"Discrete\(4, start=2\), but gave 6"),
    (dict(breach="half", obs="dict"), r"'b': Discrete\(3\)\), but gave {'a': an array of shape \(2,\)}"),
    (dict(breach="turned", obs="image"), r"\(36, 40, 3\).*shape \(40, 36, 3\)"),
    (dict(breach="rewards"), r"one number as its reward, but gave an array of shape \(2,\)"),
    (dict(breach="unpaid"), "its reward, but gave None"),
    (dict(breach="endings"), r"`terminated`, but gave an array of shape \(2,\)"),
]


@pytest.mark.parametrize(("env", "line"), BREACHES, ids=str)
@pytest.mark.parametrize(("name", "at"), [("ppo_kl", 1), ("ga_eps", 38)])
def test_a_breach_of_the_contract_is_named_whenever_it_comes(name, at, env, line):
    with pytest.raises(UsageError, match=line):
        train(name, "run", env | {"at": at}, env_id=AWKWARD, total_timesteps=400, num_envs=4)
    assert at == 1 or saved("run")["step"] >= 32


@pytest.mark.linux
@pytest.mark.parametrize(
    ("env_id", "flags"),
    [
        ("Limited-v0", {}),
        ("wrapped-v0", {}),
        ("wrapped-v0", dict(max_episode_steps=9, vector="workers", env_workers=2)),
    ],
)
def test_an_old_step_is_named_under_any_time_limit(env_id, flags):
    with pytest.raises(UsageError, match="a tuple of 4"):
        train("trpo", "run", {"breach": "four"}, env_id=f"awkward_envs:{env_id}", **flags)


@pytest.mark.parametrize(
    ("env_id", "env", "line"),
    [
        ("awkward_envs:Seedless-v0", {}, r"must accept reset\(seed=None"),
        (AWKWARD, {"obs": "words"}, "no fixed size.*mission.*ImgObsWrapper"),
        (AWKWARD, {"obs": "none"}, "Space as its observation_space, but gave None"),
        ("awkward_envs:Buggy-v0", {}, "missing 1 required.*--env-kwargs"),
        ("PointMaze_Nowhere-v3", {}, "write package:PointMaze_Nowhere-v3"),
        (awkward_envs.Awkward, {}, r"gymnasium.register\("),
    ],
)
def test_what_cannot_train_is_refused_with_the_cure(env_id, env, line):
    with pytest.raises(UsageError, match=line) as refusal:
        train("ppo_kl", "run", env, env_id=env_id)
    assert "MuJoCo" not in str(refusal.value) and "\n" not in str(refusal.value) and os.listdir() == []


def test_a_bug_in_the_users_constructor_or_module_keeps_its_traceback(tmp_path):
    with pytest.raises(ModuleNotFoundError, match="a_missing_simulator"):
        make("awkward_envs:Buggy-v0", bug="import")
    with pytest.raises(TypeError, match="colour"):
        make("awkward_envs:Buggy-v0", bug="call")
    (tmp_path / "needy.py").write_text("import a_missing_simulator")
    with pytest.raises(ModuleNotFoundError, match="a_missing_simulator"):
        make("needy:Env-v0")


def test_env_kwargs_may_be_a_dictionary():
    train("trpo", "run", env_kwargs={"length": 3, "reward": 2})
    assert final_return(resume("trpo", "run", env_kwargs='{"reward":2,"length":3}')) == 6


@pytest.mark.parametrize("act", ["dials", "grid", "switches"])
def test_each_part_of_a_multiple_action_counts_from_its_start(act):
    env, space = make(AWKWARD, act=act), awkward_envs.ACTIONS[act]
    counts = [2] * 3 if act == "switches" else space.nvec.ravel()
    combinations = np.array(list(itertools.product(*map(range, counts)))).reshape(-1, *space.shape)
    expected = combinations + ([1, -2] if act == "dials" else 0)
    np.testing.assert_array_equal(
        env.native_action(env.sizes.stretch(combinations.reshape(len(expected), -1))), expected
    )
    assert env.native_action(expected[5].ravel()).tolist() == expected[5].tolist()
    assert env.sizes.act_dim == sum(counts)


@pytest.mark.parametrize(("name", "act"), [("ppo_kl", "dials"), ("trpo", "keyboard"), ("ga_eps", "dials")])
def test_multiple_actions_train_resume_and_play(name, act):
    train(name, "run", {"act": act}, env_id=AWKWARD)
    assert play(name, resume(name, "run", total_timesteps=128), episodes=1) == [15]


def test_stacked_colour_frames_are_channels():
    env, raw = make(AWKWARD, obs="stack"), awkward_envs.Awkward("stack").reset(seed=3)[0]
    obs, _ = env.reset(seed=3)
    assert obs.shape == (6, 36, 40) and (obs[4] == raw[1, :, :, 1]).all()


@pytest.mark.parametrize(
    ("name", "flags", "line"),
    [
        ("ppo_kl", {}, "CNN on 6×36×40, for 2 continuous actions"),
        ("ga_eps", {}, "CNN on 6×36×40"),
        ("trpo", {}, "MLP on 8,640 inputs"),
        ("ga_eps", dict(raw_frames=True), "linear policy on 8,640 inputs"),
    ],
)
def test_a_run_says_what_network_it_built(name, flags, line, capsys):
    train(name, "run", {"obs": "stack"}, env_id=AWKWARD, total_timesteps=16, **flags)
    assert f"Network: {line}" in capsys.readouterr().err


def test_a_run_saved_without_raw_frames_keeps_its_flat_network():
    checkpoint = saved(train("ppo_kl", "run", {"obs": "stack"}, env_id=AWKWARD, raw_frames=True))
    del checkpoint["args"]["raw_frames"]
    checkpoint["state"]["scaler"]["_extra_state"] = torch.zeros(2, dtype=torch.float64)
    torch.save(checkpoint | {"format": 1}, "run/checkpoint.pt")
    assert play("ppo_kl", "run", episodes=1) == [15]
    assert saved(resume("ppo_kl", "run", total_timesteps=128))["sizes"]["obs_shape"] == (8640,)


@each_script
def test_act_takes_observations_in_their_own_shape(name):
    agent = load(name).load_agent(train(name, "run", {"obs": "matrix"}, env_id=AWKWARD, total_timesteps=20, episodes=0))
    obs = np.random.default_rng(0).uniform(-1, 1, (4, 2, 3))
    expected = agent.act(obs.reshape(4, 6))
    np.testing.assert_array_equal(agent.act(obs), expected)
    np.testing.assert_array_equal(agent.act(obs.reshape(2, 2, 6)), expected.reshape(2, 2, 2))
    for single in (obs[1], obs[1].ravel().tolist()):
        torch.testing.assert_close(agent.act(single), expected[1], atol=1e-6, rtol=0)
    for wrong in ({"a": obs}, [{"a": 1}] * 6, obs[:, 0]):
        with pytest.raises(UsageError, match=r"shape \(batch, 6\).*spaces.flatten"):
            agent.act(wrong)


def test_act_takes_pictures_as_the_environment_gives_them():
    agent = load("ppo_kl").load_agent(train("ppo_kl", "run", {"obs": "stack"}, env_id=AWKWARD, total_timesteps=16))
    plain, raw = make(AWKWARD, obs="stack").reset(seed=3)[0], awkward_envs.Awkward("stack").reset(seed=3)[0]
    np.testing.assert_array_equal(agent.act(raw), agent.act(plain[None])[0])


@each_kind
def test_an_environment_that_opens_once_trains_without_evaluation(name, monkeypatch):
    monkeypatch.setattr(awkward_envs.Robot, "opened", 0)
    flags = dict(env_id="awkward_envs:Robot-v0", num_envs=1)
    train(name, "run", episodes=0, **flags)
    assert name == "ga_eps" or awkward_envs.Robot.opened == 1
    assert not len(table("run/eval.tsv")["step"]) and play(name, "run", episodes=1) == [15]
    with pytest.raises(ConnectionError, match="--resume second --eval-every 0"):
        train(name, "second", **flags)
    assert saved(resume(name, "second", eval_every=0))["step"] == saved("run")["step"] and final_return("second") == 15
    with pytest.raises(UsageError, match="--play needs 1 or more"):
        play(name, "run", episodes=0)


def test_copies_that_share_a_world_are_undisturbed_without_evaluation():
    for episodes in (0, 2):
        folder = train("trpo", f"{episodes}", env_id="awkward_envs:OneWorld-v0", num_envs=1, episodes=episodes)
        assert (set(table(folder / "episodes.tsv")["return"]) == {15}) == (episodes == 0)


@each_kind
def test_info_and_success_rates_are_logged(name, capsys):
    flags = dict(num_envs=1, episodes=7, eval_every=0, log_info=("height", "name", "absent"))
    points = scalars(train(name, "run", env_id=AWKWARD, **flags))
    ends = table("run/episodes.tsv")["step"].tolist()
    assert points["info/height"] == [(step, 50) for step in ends] and "info/name" not in points
    rates = [rate for _, rate in points["charts/success_rate"]]
    before = int(name == "ga_eps")  # its episode of random actions
    assert rates == pytest.approx([(count + before) // 3 / count for count in range(1, len(ends) + 1)])
    assert points["eval/success_rate"][0][1] in (pytest.approx(2 / 7), pytest.approx(3 / 7))
    assert capsys.readouterr().err.count("no single number as `absent`. Its info has is_success, height, name") == 1
    play(name, "run", episodes=4, log_info="height")
    assert "is_success=1 height=50\nepisode=3" in (out := capsys.readouterr().out) and "\nsuccess_rate=0.25\n" in out


def test_the_success_rate_is_of_the_last_hundred_episodes_across_a_resume():
    args = harness.RunArgs(resume="run", cuda=False, total_timesteps=1000, checkpoint_every=1)
    for outcomes in ([1.0] * 60, [0.0] * 70):
        with harness.Run(args, "test") as run:
            run.keep(harness.Sizes((1,), 1))
            run.advance(1, [harness.Episode(run.step + 1, 0, 0, 1, {"is_success": outcome}) for outcome in outcomes])
            run.save_if_due()
    assert scalars("run")["charts/success_rate"][-1][1] == pytest.approx(0.3)


@pytest.mark.linux
@pytest.mark.parametrize("vector", ["sync", "workers"])
def test_a_script_can_read_info(vector):
    with harness.Envs(harness.VectorArgs(AWKWARD, num_envs=3, vector=vector, env_workers=2)) as envs:
        for _ in range(5):
            _, _, _, truncated = envs.step(np.zeros((3, 2)))
        assert truncated.all() and [info["height"] for info in envs.infos()] == [50] * 3


def test_wandb_gets_its_project_and_hears_of_a_crash(monkeypatch):
    calls = []

    def init(**where):
        calls.append((where["project"], where["entity"]))
        return SimpleNamespace(
            define_metric=lambda *_, **__: 0, log=len, finish=lambda exit_code: calls.append(exit_code)
        )

    monkeypatch.setattr("common.harness.runs.journal.import_extra", lambda *_: SimpleNamespace(init=init, run=None))
    train("trpo", "good", track=True, wandb_project_name="gaits", wandb_entity="lab")
    with pytest.raises(TrainingError):
        train("trpo", "bad", {"fault": "reward"}, track=True)
    assert calls == [("gaits", "lab"), 0, (None, None), 1]


@pytest.mark.parametrize("fault", [None, "reward"])
def test_a_callers_own_wandb_run_gets_the_metrics_and_stays_open(fault, monkeypatch):
    points, finished = [], []
    own = SimpleNamespace(define_metric=lambda *_, **__: 0, log=points.append, finish=lambda **_: finished.append(1))
    monkeypatch.setattr("common.harness.runs.journal.import_extra", lambda *_: SimpleNamespace(run=own))
    with pytest.raises(TrainingError) if fault else contextlib.nullcontext():
        train("trpo", "run", {"fault": fault}, track=True)
    assert points and not finished


@pytest.mark.parametrize(
    ("env_id", "kwargs", "shape", "frames"),
    [
        ("BreakoutNoFrameskip-v4", {}, (4, 84, 84), 4),
        ("ale_py:BreakoutNoFrameskip-v4", {}, (4, 84, 84), 4),
        ("ALE/Breakout-v5", {}, (4, 84, 84), 4),
        ("Breakout-v4", {}, (4, 84, 84), 4),
        ("awkward_envs:plain_atari-v0", {}, (4, 84, 84), 4),
        ("awkward_envs:own_atari-v0", {}, (1, 40, 40), 4),
        ("ALE/Backgammon-v5", {}, (4, 84, 84), 4),
        ("ALE/Pong-v5", dict(obs_type="grayscale", frameskip=3), (4, 84, 84), 3),
        ("ALE/Pong-v5", dict(obs_type="ram"), (128,), 4),
        ("ALE/Pong-v5", dict(continuous=True), (4, 84, 84), 4),
        ("PongNoFrameskip-v4", dict(raw_frames=True), (3, 210, 160), 1),
    ],
    ids=str,
)
def test_atari_is_known_by_its_type(env_id, kwargs, shape, frames):
    pytest.importorskip("ale_py"), pytest.importorskip("cv2")
    with make(env_id, **kwargs) as env:
        env.reset(seed=1)
        before = env.unwrapped.ale.getEpisodeFrameNumber()
        obs, *_ = env.step(0 if env.sizes.discrete else np.zeros(3))
        assert obs.shape == shape and env.unwrapped.ale.getEpisodeFrameNumber() - before == frames


@pytest.mark.parametrize(
    ("package", "env_id"),
    [("minigrid", "awkward_envs:minigrid_view-v0"), ("Box2D", "LunarLander-v3"), ("ale_py", "BreakoutNoFrameskip-v4")],
)
def test_other_peoples_environments_train_resume_and_play(package, env_id, capsys):
    pytest.importorskip(package)
    train("ppo_kl", "run", env_id=env_id, total_timesteps=16, max_episode_steps=12, episodes=1)
    assert saved(resume("ppo_kl", "run", total_timesteps=32))["step"] == 32
    assert play("ppo_kl", "run", episodes=1) == [final_return("run")] and "fresh" not in capsys.readouterr().err


def test_minigrid_without_a_wrapper_says_which():
    pytest.importorskip("minigrid")
    assert "MiniGrid-Empty-5x5-v0" in gym.registry
    with pytest.raises(UsageError, match="mission.*ImgObsWrapper"):
        make("minigrid:MiniGrid-Empty-5x5-v0")

"""The trained policy out: best.pt, --init-from, playing elsewhere, and --export."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    OFF_POLICY,
    ROOT,
    SCRIPTS,
    SHIPPED,
    Crash,
    assert_same_run,
    at_step,
    crash,
    each_kind,
    each_script,
    files,
    final_return,
    load,
    one_script,
    play,
    resource,
    resume,
    saved,
    stored_run,
    table,
    tiny,
    train,
)

from common.harness import Run, UsageError
from common.harness.runs.evaluation import Played


def raised(episodes, bonus):
    return [episode._replace(total=episode.total + bonus) for episode in episodes]


def best(folder):
    return torch.load(Path(folder, "best.pt"), weights_only=True)


@each_kind
def test_best_is_the_agent_of_the_best_evaluation(name, monkeypatch):
    real, bonuses = load("common.harness.runs.run").evaluate, iter([10, 30, 20, 20])
    monkeypatch.setattr("common.harness.runs.run.evaluate", lambda *args: raised(real(*args), next(bonuses)))
    evaluations = table(train(name, "run", total_timesteps=110) / "eval.tsv")
    assert best("run")["step"] == evaluations["step"][1] and best("run")["state"].keys() <= {"agent", "scaler"}
    assert np.mean(play(name, "run/best.pt", episodes=2)) == pytest.approx(evaluations["mean_return"][1] - 30)
    with pytest.raises(UsageError, match="only a policy.*--init-from"):
        resume(name, "run/best.pt")


@one_script
def test_best_follows_the_checkpoint_through_a_crash(name, monkeypatch):
    real = load("common.harness.runs.run").evaluate
    monkeypatch.setattr(
        "common.harness.runs.run.evaluate",
        lambda *args: raised(real(*args), -abs(int(args[4].name[5:]) - 82)),
    )
    flags = dict(checkpoint_every=48, eval_every=16, total_timesteps=160)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Run, "evaluation_due", lambda run: crash() if run.step > 95 else run.every(16))
        train(name, "run", **flags)
    assert best("run")["step"] == saved("run")["step"] > saved("run")["best"]["step"]  # saved before its evaluation
    assert_same_run(resume(name, "run"), train(name, "whole", **flags))
    torch.testing.assert_close(best("run")["state"], best("whole")["state"], atol=0, rtol=0)


@each_script
def test_a_warm_start_begins_at_the_saved_score_and_harms_nothing(name):
    before = files(train(name, "source", {"offset": 50}, seed=3, total_timesteps=32))
    flags = {k: v for k, v in tiny(name).items() if k not in ("env_id", "env_kwargs", *load(name).Args.NETWORK)}
    load(name).train(load(name).Args(**flags | dict(init_from="source", run_dir="run", seed=3, total_timesteps=32)))
    evaluations = table("run/eval.tsv")
    assert (evaluations["step"][0], evaluations["mean_return"][0]) == (0, final_return("source"))
    assert evaluations["mean_return"][-1] != evaluations["mean_return"][0] or name == "ga_eps"
    assert files("source") == before


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "ga_eps"])
def test_training_goes_on_from_the_loaded_weights(name):
    """With a step size of nearly 0, every copy of the weights must still be the source's at the end."""
    source = saved(train(name, "source", seed=3, total_timesteps=32))["state"]
    still = dict(max_kl=1e-12) if name == "trpo" else dict(learning_rate=1e-12)
    state = saved(train(name, "run", init_from="source", total_timesteps=32, **still))["state"]
    for copy in {"agent", "target"} & state.keys():
        for key in (key for key in source["agent"] if key.startswith("actor")):
            torch.testing.assert_close(state[copy][key], source["agent"][key], atol=1e-4, rtol=0)
    assert name in OFF_POLICY or state["scaler"]["stats._extra_state"]["count"] == 2 * 32


@pytest.mark.linux
@each_kind
def test_a_warm_run_resumes_exactly_without_its_source(name):
    train(name, "source", seed=3)
    whole = train(name, "whole", {"length": 4}, init_from="source/best.pt")
    with pytest.raises(Crash):
        at_step(70, crash)
        train(name, "run", {"length": 4}, init_from="source/best.pt")
    os.rename("source", "gone")
    assert_same_run(resume(name, "run", init_from="source/best.pt"), whole)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_released_run_is_a_source(name):
    folder = stored_run(name, "source")
    load(name).train(
        load(name).Args(**saved(folder)["args"] | dict(init_from="source", run_dir="run", total_timesteps=32))
    )
    assert table("run/eval.tsv")["mean_return"][0] == pytest.approx(final_return(folder), abs=1e-3)


def test_weights_put_into_ppo_kwngs_agent_before_the_loop_take_effect(monkeypatch):
    keep = Run.keep
    monkeypatch.setattr(Run, "keep", lambda *a, **kept: (keep(*a, **kept), kept["agent"].log_std.fill_(-3)))
    assert saved(train("ppo_kwng", "run"))["state"]["agent"]["log_std"].max() < -2.9


@one_script
def test_other_sizes_are_refused_by_name(name):
    train(name, "source")
    for attempt in (lambda **f: train(name, "run", init_from="source", **f), lambda **f: play(name, "source", **f)):
        with pytest.raises(UsageError, match="trained on observations of size 3 and .* Hopper-v4 has .* size 11"):
            attempt(env_id="Hopper-v4")
        with pytest.raises(UsageError, match=r"has --hidden-size \d+, not 9"):
            attempt(hidden_size=9)
    assert os.listdir() == ["source"]


def test_a_copy_that_cannot_start_warm_or_export_says_so(monkeypatch):
    monkeypatch.setattr(Run, "warm_start", lambda *_: False)
    with pytest.raises(UsageError, match="run.warm_start"):
        train("trpo", "run", init_from=str(train("trpo", "source")))
    monkeypatch.delattr(load("trpo").Agent, "for_export")
    with pytest.raises(UsageError, match="no `for_export`"):
        play("trpo", "source", export="policy.pt2")


@each_kind
def test_play_on_another_environment_of_the_same_sizes(name):
    train(name, "run", {"obs_unit": 2}, env_id="toy_envs:Units-v0")
    assert play(name, "run", env_id="awkward_envs:Awkward-v0", episodes=2) == [15, 15]


RUN_ALONE = """
import glob, sys, numpy as np, torch
sys.modules["common"] = None  # even where it is installed
for path in glob.glob("*.pt2") + glob.glob("*.onnx"):
    data = np.load(path + ".npz")
    policy = torch.export.load(path).module() if path.endswith(".pt2") else None
    for count in (1, 300):
        obs = data["obs"][:count]
        if path.endswith(".pt2"):
            actions = policy(torch.from_numpy(obs)).numpy()
        else:
            import onnxruntime
            (actions,) = onnxruntime.InferenceSession(path).run(["actions"], {"obs": obs})
        np.testing.assert_allclose(actions, data["actions"][:count], atol=1e-5, rtol=0, err_msg=path)
    assert not policy or policy.to("meta")(torch.from_numpy(obs).to("meta")).is_meta
    print(path)
"""
EXPORTS = [(name, {"offset": 1000}) for name in SCRIPTS]
EXPORTS += [
    ("ppo_kl", {"obs": "image", "act": "discrete"}),
    ("ga_eps", {"obs": "image"}),
    ("trpo", {"act": "infinite"}),
]


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
@pytest.mark.ci
def test_an_exported_policy_acts_alike_in_a_process_without_this_project(suffix):
    if suffix == ".onnx":
        pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    generator, clipped = np.random.default_rng(0), 0
    exports = EXPORTS if suffix == ".pt2" else [EXPORTS[0], EXPORTS[3], *EXPORTS[-3:-1]]
    for number, (name, env) in enumerate(exports):
        bold = dict(learning_rate=0.3) if name == "ppo_kwng" else {}  # so that its actions pass the bounds
        agent = load(name).load_agent(train(name, f"run{number}", env, total_timesteps=32, **bold))
        assert play(name, f"run{number}", export=f"{number}{suffix}") == []
        content = Path(f"{number}{suffix}").read_bytes()
        assert str(ROOT).encode() not in content and sys.prefix.encode() not in content
        obs = generator.normal(env.get("offset", 0) + np.array([2, 0.5, 15]), 3, (300, 3)).astype(np.float32)
        if agent.sizes.image:
            obs = generator.integers(256, size=(300, *agent.sizes.obs_shape), dtype=np.uint8)
        actions = agent.act(obs)
        clipped += 0 if agent.sizes.discrete else np.isin(actions, agent.sizes.high).sum()
        np.savez(f"{number}{suffix}.npz", obs=obs, actions=actions)
    done = subprocess.run([sys.executable, "-I", "-c", RUN_ALONE], capture_output=True, text=True)
    assert len(done.stdout.split()) == len(exports) and clipped, done.stderr


def test_an_export_that_cannot_be_made_is_refused(monkeypatch):
    before = files(train("trpo", "run"))
    Path("taken.pt2").write_text("mine")
    with pytest.raises(UsageError, match="taken.pt2 exists"):
        play("trpo", "run", export="taken.pt2")
    for path in ("policy.pt", "missing/policy.pt2"):
        with pytest.raises(UsageError, match="--export needs a new .pt2 or .onnx file"):
            play("trpo", "run", export=path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UsageError, match="`onnx` extra"):
        play("trpo", "run", export="policy.onnx")
    act = load("trpo").Agent.act
    monkeypatch.setattr(load("trpo").Agent, "act", lambda agent, obs: act(agent, obs) + 0.01)
    with pytest.raises(UsageError, match="different actions"):
        play("trpo", "run", export="policy.pt2")
    assert files("run") == before and sorted(os.listdir()) == ["run", "taken.pt2"]


@pytest.mark.parametrize("kind", ["memory", "noise"])
def test_a_policy_that_answers_the_same_input_differently_is_not_exported(kind, monkeypatch):
    act, calls = load("trpo").Agent.act, iter(range(99))
    change = (lambda: 1e-6 * next(calls)) if kind == "memory" else (lambda: 1e-6 * np.random.random())
    monkeypatch.setattr(load("trpo").Agent, "act", lambda agent, obs: act(agent, obs) + change())
    with pytest.raises(UsageError, match="answers the same input differently"):
        play("trpo", train("trpo", "run", total_timesteps=16), export="policy.pt2")


@pytest.mark.linux
def test_an_export_onto_a_full_disk_names_the_cause():
    train("trpo", "run", total_timesteps=16)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(UsageError, match="cannot export to policy.pt2.*File too large"):
            play("trpo", "run", export="policy.pt2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == ["run"]


def test_env_kwargs_are_merged_with_the_runs_own():
    train("trpo", "run", {"reward": 2, "length": 4})
    assert play("trpo", "run", episodes=1, env_kwargs={"length": 3}) == [6]
    assert final_return(train("trpo", "tuned", {"reward": 5}, init_from="run")) == 20
    assert final_return(resume("trpo", "run", env_kwargs={"length": 4}, total_timesteps=112)) == 8


@pytest.mark.parametrize("release", [False, True])
def test_an_export_prints_and_stores_the_layout_of_its_input(release, capsys):
    checkpoint = saved(train("trpo", "run", {"obs": "dict"}, total_timesteps=16))
    if release:
        del checkpoint["sizes"]["layout"]
        torch.save(checkpoint, "run/checkpoint.pt")
    play("trpo", "run", export="policy.pt2")
    torch.export.load("policy.pt2", extra_files=(extra := {"layout": ""}))
    space = load("toy_envs").OBSERVATIONS["dict"]()
    flat = load("gymnasium").spaces.flatten(space, {"gears": np.array([1, 0]), "position": np.full((2, 2), 0.5)})
    parts = {part["key"]: flat[part["start"] : part["stop"]].tolist() for part in json.loads(extra["layout"])}
    assert parts == {"obs['gears']": [0, 1, 1, 0, 0], "obs['position']": [0.5] * 4}
    assert "] obs['gears'], one-hot of MultiDiscrete([2 3])" in capsys.readouterr().err


@pytest.mark.parametrize(("discrete", "single"), [(False, (1,)), (True, ())])
def test_one_observation_of_size_1_gets_one_action(discrete, single):
    agent = load("trpo").load_agent(
        train("trpo", "run", {"discrete": discrete}, env_id="toy_envs:Aim-v0", total_timesteps=16)
    )
    assert [agent.act(np.zeros(shape)).shape for shape in [(1,), (1, 1), (3,)]] == [single, (1, *single), (3, *single)]


def test_the_last_line_gives_the_final_and_the_best_return(monkeypatch, capsys):
    returns = iter([10, 3000, 20])
    monkeypatch.setattr("common.harness.runs.run.evaluate", lambda *_: [Played(next(returns), 1, {}, False, [])])
    train("trpo", "run")
    assert capsys.readouterr().err.endswith("Final return 20.0. The best, 3,000.0 at step 64, is in run/best.pt\n")

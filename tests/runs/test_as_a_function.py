"""`train` inside somebody's program or notebook."""

import dataclasses
import os
import random
import re
import signal
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_same_run,
    at_step,
    each_kind,
    each_script,
    load,
    module_of,
    path_of,
    play,
    resume,
    saved,
    table,
    train,
    undisturbed,
)

from common import harness
from common.harness import UsageError


def callers_state():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return generators, np.random.get_state()[2], torch.get_num_threads(), os.getcwd()


@each_script
def test_train_and_play_leave_the_callers_generators_and_threads_alone(name):
    before = callers_state()
    train(name, "run", env_id="stateful_envs:Shuffled-v0", threads=2)
    assert callers_state() == before
    play(name, "run", threads=2, stochastic=True)
    assert callers_state() == before
    with pytest.raises(ZeroDivisionError):
        at_step(20, lambda: 1 / 0)
        train(name, "failed", threads=2)
    assert callers_state() == before


def assigned(args):
    args.total_timesteps = 1_000_000
    return args


@pytest.mark.parametrize(
    "give",
    [
        assigned,
        lambda args: dataclasses.replace(args, total_timesteps=args.total_timesteps),
        lambda args: dataclasses.replace(assigned(args), threads=1),
        lambda args: dataclasses.replace(type(args)(total_timesteps=1_000_000), resume="run"),
    ],
)
def test_a_flag_that_is_set_to_its_default_counts_as_given(give):
    train("trpo", "run")
    args = harness.resolve(give(load("trpo").Args(resume="run")), "trpo")
    assert (args.total_timesteps, args.hidden_size) == (1_000_000, 8)


def test_so_does_a_small_number_and_a_flag_that_is_given_by_its_place():
    train("trpo", "run", seed=5)
    args_class = load("trpo").Args
    for args in (dataclasses.replace(args_class(resume="run"), seed=1), args_class("Hopper-v4", resume="run")):
        with pytest.raises(UsageError, match="drop the flag"):
            harness.resolve(args, "trpo")


@each_script
def test_a_listener_hears_each_evaluation_and_changes_nothing(name):
    heard = []
    with harness.on_evaluation(lambda step, score: heard.append([step, score])):
        train(name, "run")
    evaluations = table("run/eval.tsv")
    assert heard == np.c_[evaluations["step"], evaluations["mean_return"]].tolist() and len(heard) > 1
    assert_same_run("run", undisturbed(name))


@each_kind
@pytest.mark.parametrize("by_raising", [False, True])
def test_a_listener_stops_the_run_which_is_saved_and_resumes_exactly(name, by_raising):
    with harness.on_evaluation(lambda *_: 1 / (not by_raising) > np.zeros(1)[0]):
        if by_raising:
            pytest.raises(ZeroDivisionError, train, name, "run", checkpoint_every=0)
        else:
            assert train(name, "run", checkpoint_every=0) == Path("run")
    assert 32 <= saved("run")["step"] <= 45 and not saved("run")["unevaluated"]
    assert_same_run(resume(name, "run"), undisturbed(name))


@pytest.mark.ci
def test_the_optuna_recipe_prunes_and_finds_the_best_trial():
    optuna = pytest.importorskip("optuna")
    (recipe,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/comparing.md").read_text(encoding="utf-8"), re.DOTALL)
    smaller = recipe.replace(
        "total_timesteps=40_000, eval_every=10_000", "total_timesteps=128, eval_every=32, num_steps=2"
    )
    assert smaller != recipe
    study = module_of(smaller.replace("n_trials=20", "n_trials=8").replace("=rate,", "=rate, episodes=1,")).study
    states = [trial.state for trial in study.trials]
    assert optuna.trial.TrialState.PRUNED in states and len({trial.params["rate"] for trial in study.trials}) == 8
    finals = [table(folder / "eval.tsv")["mean_return"][-1] for folder in sorted(Path("runs").iterdir())]
    assert study.best_value == finals[study.best_trial.number]


def test_a_policy_under_another_name_is_refused_at_once():
    with (
        harness.Run(harness.RunArgs(run_dir="run", cuda=False), "test") as run,
        pytest.raises(UsageError, match="agent="),
    ):
        run.keep(harness.Sizes((1,), 1), policy=torch.nn.Linear(1, 1))
    assert os.listdir() == []


class Doubler:
    def __init__(self, args):
        self.close = int

    def play(self, agent, tasks, offset):
        return [2 * task + offset for task in tasks]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v4"])
def test_spread_takes_ordinary_flags(env_id):
    with harness.spread(Doubler, harness.VectorArgs(env_id, cuda=False, env_workers=2)) as players:
        assert players(None, [1, 2, 3], 10) == [12, 14, 16]


@pytest.mark.parametrize("theirs", [["__init__.py", "gae.py"], ["gae.py"], ["__init__.py", "logger.py"]], ids=str)
def test_a_package_of_the_users_that_is_called_common_gives_one_error_that_names_it(theirs):
    """An editable install finds `common.harness` by its full name, whichever `common` was imported."""
    Path("common").mkdir()
    for name in theirs:
        Path("common", name).touch()
    program = f"""if True:
        import importlib.util, sys, common
        spec = importlib.util.spec_from_file_location("common.harness", {str(ROOT / "common/harness/__init__.py")!r})
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    """
    failure = subprocess.run([sys.executable, "-S", "-c", program], capture_output=True, text=True, env={}).stderr
    assert re.search(r"ImportError: your package \S*common hides readable-rl's `common`", failure.splitlines()[-1])


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys.modules.get("ipykernel", types.ModuleType("ipykernel")))
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])


def test_in_a_notebook_there_is_a_bar_and_an_interrupt_says_how_to_go_on_in_python(kernel, capsys):
    at_step(23, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train("trpo", "run")
    printed = capsys.readouterr().err
    assert "%|" in printed and "To go on: train(Args(resume='run'))" in printed


@each_script
def test_a_script_that_is_pasted_into_a_cell_trains_with_its_defaults(name, kernel):
    cell, trained = module_of(path_of(name).read_text(encoding="utf-8")), []
    harness.main(cell.Args, trained.append, None, cell.__doc__)
    assert trained == [cell.Args()]


@pytest.mark.parametrize(("answer", "stops"), [(True, True), (np.True_, True), (17, False), ("text", False)])
def test_only_true_stops_a_run_and_the_run_says_so(answer, stops, capsys):
    with harness.on_evaluation(lambda *_: answer):
        train("trpo", "run")
    assert saved("run")["step"] == (32 if stops else 96)
    assert ("The listener returned True" in capsys.readouterr().err) == stops
    assert ("(stopped at step 32)" in load("report").table(load("report").read([Path("run")]))) == stops


@each_kind
def test_a_listener_that_loads_the_agent_or_draws_numbers_changes_nothing(name):
    with harness.on_evaluation(lambda *_: [load(name).load_agent("run"), torch.rand(1), np.random.random()]):
        train(name, "run")
    assert_same_run("run", undisturbed(name))

"""What was released keeps working: its scripts, flags, signatures and run folders.

An archive is `git archive` of a release's scripts and `common/`. Like the run folders beside it, it is never redone:
a later release adds its own.
"""

import ast
import dataclasses
import inspect
import shutil
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import pytest
import torch
from helpers import (
    RELEASES,
    SHIPPED,
    load,
    play,
    released,
    released_folder,
    resume,
    saved,
    scalars,
    sources,
    spy,
    table,
    tiny,
    train,
)

each_script = pytest.mark.parametrize("name", SHIPPED)
each_release = pytest.mark.parametrize("release", RELEASES)


def assert_accepts_the_same(definition, function):
    """The old parameters come first, by the same names; what was optional still is, and so is all that is new."""
    old = [argument.arg for argument in definition.args.args if argument.arg != "self"]
    required = len(old) - len(definition.args.defaults)
    today = [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]
    assert [parameter.name for parameter in today[: len(old)]] == old, definition.name
    for parameter in today[required:]:
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        assert variadic or parameter.default is not parameter.empty, f"{definition.name}: {parameter.name}"


def assert_still_there(definitions, owner):
    for node in definitions:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            assert all(hasattr(owner, name) for name in ast.literal_eval(node.value))
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            assert node.targets[0].id.startswith("_") or hasattr(owner, node.targets[0].id), node.targets[0].id
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or (node.name[0] == "_" and node.name != "__init__"):
            continue
        today = getattr(owner, node.name)
        if isinstance(node, ast.ClassDef):
            assert_still_there(node.body, today)
            if hasattr(today, "_fields"):  # programs unpack these
                assert list(today._fields) == [line.target.id for line in node.body if isinstance(line, ast.AnnAssign)]
        elif callable(today):
            assert_accepts_the_same(node, today)


@each_release
def test_released_names_accept_their_released_arguments(release):
    for module, source in sources(release).items():
        if "._" not in module:
            assert_still_there(ast.parse(source).body, load(module))


@each_release
@each_script
def test_released_flags_keep_their_types_and_choices(name, release):
    def flags(module):
        return {field.name for field in dataclasses.fields(module.Args)}

    old, today = (get_type_hints(module.Args) for module in (released(name, release), load(name)))
    assert set(saved(released_folder(name, "run", release))["args"]) <= flags(load(name))
    for flag in flags(released(name, release)):
        if get_origin(old[flag]) is Literal:
            assert set(get_args(old[flag])) <= set(get_args(today[flag])), flag
        else:
            assert old[flag] == today[flag], flag


@each_release
@each_script
def test_a_released_script_trains_resumes_and_plays(name, release):
    script = released(name, release)
    known = {field.name for field in dataclasses.fields(script.Args)}
    flags = {flag: value for flag, value in tiny(name, run_dir="run").items() if flag in known}
    script.train(script.Args(**flags))
    script.train(script.Args(resume="run", total_timesteps=160))
    assert saved("run")["step"] > 140
    returns = script.play(script.Args(play="run", episodes=2))
    assert np.mean(returns) == table("run/eval.tsv")["mean_return"][-1]
    assert play(name, "run", episodes=2) == returns


@each_release
@each_script
def test_format_1_still_opens(name, release, monkeypatch):
    assert saved(released_folder(name, "run", release))["format"] == 1
    assert np.mean(play(name, "run", episodes=2)) == pytest.approx(table("run/eval.tsv")["mean_return"][-1], abs=1e-3)
    before, notices = table("run/episodes.tsv")["return"], spy(monkeypatch, load("common.run"), "say")
    after = table(resume(name, "run", total_timesteps=160) / "episodes.tsv")["return"]
    assert len(after) > len(before) and (after[: len(before)] == before).all()
    assert not any("afresh" in arguments[0] for arguments, _ in notices)


@each_release
@each_script
def test_a_released_run_goes_on_as_the_algorithm_that_it_was(name, release, monkeypatch):
    """Today's script and the released one go on from the same folder, twice, and agree, but for corrected faults."""
    for correction in ("rescale", "void_failed_record") if release == "98fdcc2" else ():
        monkeypatch.setattr(load("ga_eps"), correction, lambda *_: None)
    script = released(name, release)
    for folder, module in (("then", script), ("now", load(name))):
        released_folder(name, folder, release)
        for budget in (128, 192):
            module.train(module.Args(resume=folder, total_timesteps=budget))
    then, now = saved("then")["state"], saved("now")["state"]
    assert then.keys() <= now.keys()
    rounding = 1e-6 if name == "ppo_kwng" else 0  # `woodbury` divides g by Δ, where it divided B
    torch.testing.assert_close(now["agent"], then["agent"], atol=rounding, rtol=0)
    returns = [table(f"{folder}/episodes.tsv")["return"] for folder in ("now", "then")]
    np.testing.assert_allclose(*returns, atol=100 * rounding, rtol=0)
    assert scalars("then").keys() <= scalars("now").keys()


def test_ppo_kwngs_update_takes_a_direction_with_the_released_seven_arguments(monkeypatch):
    script, steps = load("ppo_kwng"), []
    update = script.update

    def own(theta, agent, batch, draws, clip, damping, args):
        steps.append(script.descent_direction(theta, agent, batch, draws, clip, damping, args))
        return steps[-1]

    monkeypatch.setattr(script, "update", lambda *args, **kwargs: update(*args, own, **kwargs))
    train("ppo_kwng", "run")
    assert len(steps) == 12


@pytest.mark.parametrize(
    ("name", "flags"), [("ddpg_replay", dict(exploration="gaussian")), ("td3_uncertainty", dict(rnd_bonus=0.5))]
)
def test_a_released_run_in_another_mode_goes_on_with_its_columns_and_its_bonus(name, flags):
    script = released(name)
    known = {field.name for field in dataclasses.fields(script.Args)}
    script.train(script.Args(**{k: v for k, v in tiny(name, run_dir="then", **flags).items() if k in known}))
    shutil.copytree("then", "now")
    script.train(script.Args(resume="then", total_timesteps=160))
    resume(name, "now", total_timesteps=160)
    torch.testing.assert_close(saved("now")["state"]["agent"], saved("then")["state"]["agent"], atol=0, rtol=0)
    assert list(table("now/experiences_log.txt")) == list(table("then/experiences_log.txt"))

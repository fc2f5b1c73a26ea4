"""What was released keeps working: its scripts, flags, signatures and run folders.

An archive is `git archive` of a release's scripts and `common/`. Like the run folders beside it, it is never redone:
a later release adds its own.
"""

import ast
import dataclasses
import inspect
import shutil
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import pytest
import torch
from helpers import (
    RELEASES,
    SHIPPED,
    WITH_UNITS,
    load,
    module_of,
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


@pytest.fixture
def same_draws(monkeypatch):
    """A released buffer asks for a number below its length, and today's for a large one of which it takes the rest."""
    randint = torch.randint
    monkeypatch.setattr(torch, "randint", lambda high, size, **more: randint(2**62, size, **more) % high)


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
            if "NamedTuple" in map(ast.unparse, node.bases):  # programs unpack these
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
    script.train(script.Args(**flags | dict(total_timesteps=32)))
    script.train(script.Args(resume="run", total_timesteps=64))
    assert saved("run")["step"] > 44
    returns = script.play(script.Args(play="run", episodes=2))
    assert np.mean(returns) == table("run/eval.tsv")["mean_return"][-1]
    assert play(name, "run", episodes=2) == returns


@each_release
@each_script
def test_format_1_still_opens(name, release, monkeypatch):
    assert saved(released_folder(name, "run", release))["format"] == 1
    assert np.mean(play(name, "run", episodes=2)) == pytest.approx(table("run/eval.tsv")["mean_return"][-1], abs=1e-3)
    before, notices = table("run/episodes.tsv")["return"], spy(monkeypatch, load("common.run"), "say")
    after = table(resume(name, "run", total_timesteps=128) / "episodes.tsv")["return"]
    assert len(after) > len(before) and (after[: len(before)] == before).all()
    assert not any("afresh" in arguments[0] for arguments, _ in notices)


@each_release
@each_script
def test_a_released_run_goes_on_as_the_algorithm_that_it_was(name, release, monkeypatch, same_draws):
    """Today's script and the released one go on from the same folder, twice, and agree, but for corrected faults."""
    for correction in ("rescale", "void_failed_record") if release == "98fdcc2" else ():
        monkeypatch.setattr(load("ga_eps"), correction, lambda *_: None)
    script = released(name, release)
    for folder, module in (("then", script), ("now", load(name))):
        released_folder(name, folder, release)
        for budget in (112, 144):
            module.train(module.Args(resume=folder, total_timesteps=budget))
    then, now = saved("then")["state"], saved("now")["state"]
    assert then.keys() <= now.keys()
    rounding = 1e-6 if name == "ppo_kwng" else 0  # `woodbury` divides g by Δ, where it divided B
    torch.testing.assert_close(now["agent"], then["agent"], atol=rounding, rtol=0)
    returns = [table(f"{folder}/episodes.tsv")["return"] for folder in ("now", "then")]
    np.testing.assert_allclose(*returns, atol=100 * rounding, rtol=0)
    assert scalars("then").keys() <= scalars("now").keys()


def released_loop(name):
    """The last release's `train`, as a program that imports all the rest from today's."""
    nodes = [node for node in ast.parse(sources("43bd143")[name]).body if getattr(node, "name", None) == "train"]
    return module_of("program", f"from {name} import *\n" + ast.unparse(ast.Module(nodes, [])))


@pytest.mark.parametrize("name", [name for name in SHIPPED if name != "ga_eps"])
def test_a_released_loop_on_todays_names_trains_as_todays_loop_does(name):
    flags = dict(dropout_rate=0.0, covariance_scale=0, train_dropout=False) if name == "td3_uncertainty" else {}
    with pytest.MonkeyPatch.context() as patch:  # TD3's masks were drawn at other moments
        patch.setattr(load("td3_uncertainty"), "draw_masks", lambda like, _: torch.ones_like(like))
        released_loop(name).train(load(name).Args(**tiny(name, run_dir="then", **flags)))
        train(name, "now", **flags)
    torch.testing.assert_close(saved("then")["state"]["agent"], saved("now")["state"]["agent"], atol=1e-6, rtol=0)
    assert scalars("then").keys() == scalars("now").keys()
    for log in Path("now").glob("*.txt"):
        assert list(table(f"then/{log.name}")) == list(table(log))


def test_ppo_kwngs_update_takes_a_direction_with_the_released_seven_arguments(monkeypatch):
    script, steps = load("ppo_kwng"), []

    def own(theta, agent, batch, draws, clip, damping, args):
        steps.append(script.descent_direction(theta, agent, batch, draws, clip, damping, args))
        return steps[-1]

    def learn(agent, theta, optimizers, *rest):
        return script.update(agent, theta, optimizers["optimizer"], *rest, own)

    monkeypatch.setattr(script, "learn", learn)
    train("ppo_kwng", "run", separate_critic=False)
    assert len(steps) == 12


@pytest.mark.parametrize("flags", [{}, dict(kwng_state=False, kwng_every="minibatch")], ids=str)
def test_embed_may_be_replaced_by_a_function_of_four_arguments(flags, monkeypatch):
    monkeypatch.setattr(load("ppo_kwng"), "embed", lambda mean, std, values, noise: values[:, None])
    points = scalars(train("ppo_kwng", "run", total_timesteps=16, **flags))
    assert points["kwng/cosine"][0][1] == pytest.approx(1) and points["kwng/critic_cosine"][0][1] < 0.99


LOSSES = [("ppo_kwng", "ppo_loss"), ("ppo_kl", "ppo_loss"), ("trpo", "critic_loss")]
LOSSES += [(name, loss) for name in WITH_UNITS for loss in ("critic_loss", "actor_loss")]


@pytest.mark.parametrize(("name", "loss"), LOSSES)
def test_a_loss_may_be_replaced_from_outside(name, loss, monkeypatch):
    calls = spy(monkeypatch, load(name), loss)
    train(name, "run", total_timesteps=32, episodes=0)
    assert len(calls) >= 2


@pytest.mark.parametrize(
    ("name", "flags"), [("ddpg_replay", dict(exploration="gaussian")), ("td3_uncertainty", dict(rnd_bonus=0.5))]
)
def test_a_released_run_in_another_mode_goes_on_with_its_columns_and_its_bonus(name, flags, same_draws):
    script = released(name)
    known = {field.name for field in dataclasses.fields(script.Args)}
    script.train(script.Args(**{k: v for k, v in tiny(name, run_dir="then", **flags).items() if k in known}))
    shutil.copytree("then", "now")
    script.train(script.Args(resume="then", total_timesteps=128))
    resume(name, "now", total_timesteps=128)
    torch.testing.assert_close(saved("now")["state"]["agent"], saved("then")["state"]["agent"], atol=0, rtol=0)
    assert list(table("now/experiences_log.txt")) == list(table("then/experiences_log.txt"))

"""The scripts repeat each other on purpose. What they repeat is identical, so that a diff shows only an idea."""

import ast
import functools
import re
from collections import defaultdict

import pytest
from helpers import ROOT, SHIPPED

ON_POLICY, OFF_POLICY = ["ppo_kwng", "ppo_kl", "trpo"], ["td3_uncertainty", "ddpg_replay"]
SOURCES = {name: (ROOT / f"{name}.py").read_text(encoding="utf-8") for name in SHIPPED}
REPEATS = [
    (SHIPPED, "load_agent play"),
    (ON_POLICY, "orthogonal"),
    (["ppo_kl", "trpo"], "Gaussian Categorical FreeLogStd Batch Agent.observe Agent.as_policy"),
    (["ppo_kwng", "trpo"], "mlp Agent.normalize"),
    (["ppo_kwng", "trpo", "ddpg_replay"], "unflatten"),
    (["ppo_kl", "trpo"], "minibatches"),
    (OFF_POLICY, "mlp ReplayBuffer soft_update remember shift saturation updates_earned Agent.observe"),
    (OFF_POLICY, "OrnsteinUhlenbeck warm_up_rho to_uniform Args.worth_compiling Args.fitted_defaults"),
]


@functools.cache
def definitions(script):
    found = defaultdict(str)
    for node in ast.parse(SOURCES[script]).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            lines = SOURCES[script].splitlines()
            for part in [node, *(method for method in node.body if isinstance(method, ast.FunctionDef))]:
                start = min(thing.lineno for thing in [part, *part.decorator_list])
                name = node.name if part is node else f"{node.name}.{part.name}"
                found[name] = "\n".join(lines[start - 1 : part.end_lineno])
    return found


@pytest.mark.parametrize(("scripts", "name"), [(s, name) for s, names in REPEATS for name in names.split()], ids=str)
def test_a_repeat_is_identical(scripts, name):
    first, *others = [definitions(script)[name] for script in scripts]
    assert first and all(other == first for other in others)


@pytest.mark.parametrize("script", SHIPPED)
def test_a_script_stands_alone_but_for_five_imports(script):
    imports = [node for node in ast.walk(ast.parse(SOURCES[script])) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = [getattr(node, "module", None) or node.names[0].name for node in imports]
    assert 0 < sum(module.startswith("common") for module in modules) <= 5
    assert not set(modules) & set(SHIPPED) and not any(module.startswith("common.harness.") for module in modules)


def test_a_folder_of_the_harness_imports_from_none_after_it_and_the_rest_of_common_from_none():
    levels = {"envs": 2, "runs": 3, "tools": 4}
    for path in set((ROOT / "common").rglob("*.py")) - {ROOT / "common/harness/__init__.py"}:
        level = levels.get(path.parent.name, int(path.parent.name == "harness"))
        for folder in re.findall(r"(?:from|import) common\.harness\.?(\w*)", path.read_text(encoding="utf-8")):
            assert folder and levels.get(folder, 1) <= level, path

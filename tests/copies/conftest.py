"""The check of a copy. With --script it checks that file; otherwise our scripts, and the recipes of the docs."""

from pathlib import Path

import pytest
from helpers import SCRIPTS, path_of
from recipes import RECIPES, source_of
from subject import Subject


def pytest_configure(config):
    if not (script := config.getoption("script")):
        return
    path = Path(config.invocation_params.dir, script).resolve()
    if problem := Subject.problem_with(path):
        raise pytest.UsageError(problem)
    config.subject = Subject(path)
    config.option.showcapture, config.option.reportchars = "no", "s"
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:torch")  # they are not the copy's fault
    if config.option.markexpr in ("", "not slow and not ci"):
        config.option.markexpr = "not maths"
    elif "maths" not in config.option.markexpr:
        config.option.markexpr = f"({config.option.markexpr}) and not maths"


def pytest_generate_tests(metafunc):
    if "subject" in metafunc.fixturenames and not metafunc.config.getoption("script"):
        recipes = [pytest.param(name, marks=pytest.mark.ci) for name in RECIPES]
        names = SCRIPTS if metafunc.definition.get_closest_marker("maths") else [*SCRIPTS, *recipes]
        metafunc.parametrize("subject", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def subject(request, tmp_path_factory):
    if request.config.getoption("script"):
        return request.config.subject
    if request.param in SCRIPTS:
        return Subject(path_of(request.param))
    path = tmp_path_factory.mktemp("recipe") / f"{request.param}.py"
    path.write_text(source_of(request.param), encoding="utf-8")
    return Subject(path)

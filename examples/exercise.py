"""Write an exercise of the course: a copy of today's script that lacks one function's body, or has one silent bug.

    python examples/exercise.py ppo_loss    # writes exercise_ppo_loss.py, and prints the command that marks it

If you are the student, do not read on: this file has the bugs.
"""

import ast
import importlib
import shlex
from pathlib import Path
from typing import Literal

import tyro

from common.harness.errors import UsageError, exit_status

# A function to write: the script that has it
TO_WRITE = {
    "log_prob": "plain_ppo",
    "ppo_loss": "plain_ppo",
    "conjugate_gradient": "trpo",
    "damped_solve": "ppo_kwng",
    "td_target": "plain_td3",
    "posterior_noise": "td3_uncertainty",
    "select": "ga_eps",
}
# A bug to find: the script, its right text and the wrong one
TO_FIND = {
    "bug_in_ppo": ("plain_ppo", "(advantages + values).flatten()", "(advantages + values).view(-1, 1)"),
    "bug_in_td3": (
        "plain_td3",
        "step.next_obs), step.terminated)",
        "step.next_obs), step.terminated | step.truncated)",
    ),
}
Name = Literal[*TO_WRITE, *TO_FIND]  # type: ignore[valid-type]


def text_of(script: str) -> str:
    return Path(str(importlib.import_module(script).__file__)).read_text(encoding="utf-8")


def with_body(source: str, name: str, body: str) -> str:
    """`source`, with `body` for all that follows the function's docstring."""
    (function,) = [node for node in ast.walk(ast.parse(source)) if getattr(node, "name", None) == name]
    assert isinstance(function, ast.FunctionDef) and ast.get_docstring(function)
    docstring, lines = function.body[0], source.splitlines(keepends=True)
    indent = " " * docstring.col_offset
    lines[docstring.end_lineno : function.end_lineno] = [f"{indent}{line}\n" for line in body.splitlines()]
    return "".join(lines)


def exercise(name: str) -> str:
    if name in TO_FIND:
        script, right, wrong = TO_FIND[name]
        assert text_of(script).count(right) == 1
        return text_of(script).replace(right, wrong)
    gap = 'raise NotImplementedError("Replace this line by code for the equation in the docstring above it.")'
    return with_body(text_of(TO_WRITE[name]), name, gap)


def main(name: tyro.conf.Positional[Name], out: Path | None = None) -> None:
    out = out or Path(f"exercise_{name}.py")
    text = exercise(name)
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {out} ({error.strerror}): give --out a new file") from None
    task = "Find its one bug" if name in TO_FIND else f"Write the body of `{name}`"
    check = f"python -m pytest tests/copies --script {shlex.quote(str(out))}" + " -m maths" * (name in TO_WRITE)
    print(f"Wrote {out}. {task}, and then check it in the clone with:\n    {check} -x")


if __name__ == "__main__":
    with exit_status():
        tyro.cli(main, description=__doc__)

"""What the experiments in this folder share: training without a trace, and printing a table."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np


@contextmanager
def trained(script: ModuleType, **flags: Any) -> Iterator[Path]:
    """The folder of a silent run on one CPU core. It is deleted afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        with redirect_stderr(io.StringIO()):
            script.train(script.Args(run_dir=folder, cuda=False, compile=False, env_workers=1, **flags))
        yield Path(folder)


def read_table(path: Path) -> np.ndarray:
    """A table of a run folder, whose columns can be picked by name. numpy renames `return` to `return_`."""
    return np.genfromtxt(path, delimiter="\t", names=True, ndmin=1)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def by_seed(values: Any, form: str = ".2f") -> str:
    return "; ".join(format(value, form) for value in values)

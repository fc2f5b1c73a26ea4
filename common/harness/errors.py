"""The two ways in which a run fails on purpose, and their exit statuses."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import TextIO

from tqdm import tqdm


class UsageError(Exception):
    """Bad input: the message names the cause and the cure. Exit status 2."""


class TrainingError(Exception):
    """Training cannot go on; the last good checkpoint is kept. Exit status 1."""


class Divergence(TrainingError):
    """The policy's own numbers have run away, so its state is not worth saving."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


@contextmanager
def exit_status() -> Iterator[None]:
    """Turn our errors into a line and a status. Any other exception keeps its traceback."""
    try:
        yield
    except (UsageError, TrainingError) as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def say(line: str, stream: TextIO | None = None) -> None:
    """Print, by default to standard error, without breaking the progress bar. A reader that has gone harms nothing."""
    stream = stream or sys.stderr
    try:
        tqdm.write(line, file=stream)
        stream.flush()
    except OSError:  # a closed pipe or a dropped terminal: all later output goes nowhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


say_once = cache(say)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"this needs the `{extra}` extra ({error}): pip install '.[{extra}]' in the clone") from None

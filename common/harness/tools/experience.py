"""The experience log: writing it, and reading it back, also after pandas or a spreadsheet has saved it."""

import csv
import fileinput
import itertools
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from common.harness.envs.spaces import Sizes
from common.harness.envs.vector import Step
from common.harness.errors import UsageError, say
from common.harness.runs.run import Run

_BLOCK = 4096  # rows in memory at a time
_WORDS = {"true": "1", "false": "0", "": "nan", "na": "nan"}
_SCALARS = ("r", "d")
_ARRAYS = {"o": "observations", "a": "actions", "r": "rewards", "o2": "next_observations", "d": "terminated"}


class ExperienceLog:
    def __init__(self, run: Run, steps_per_epoch: int) -> None:
        self._run, self._steps_per_epoch = run, steps_per_epoch

    def write(self, arrays: Mapping[Any, Any], step: Step, last: Mapping[Any, Any] | None = None) -> None:
        """Append the environments' last step. A row has its number, the `arrays`, how it ended, and then `last`."""
        run, envs = self._run, np.arange(len(step.reward))
        numbers = run.step - len(envs) + envs
        columns: dict[Any, Any] = {"Epoch": numbers // self._steps_per_epoch, "Step": numbers}
        columns |= {key: array for key, array in arrays.items() if key != "d"}
        for key in ("o", "o2"):  # nine digits where they are enough
            single = columns[key].astype(np.float32)
            columns[key] = single if (single == columns[key]).all() else columns[key]
        columns |= {"d": step.terminated, "Time": run.seconds, "truncated": step.truncated, "env": envs, **(last or {})}
        if numbers[0] == 0:
            row_bytes = 11 * (sum(map(np.size, columns.values())) // len(envs)) - 30
            megabytes = math.ceil(row_bytes * run.budget / 1e6)
            say(f"experiences_log.txt will grow to about {megabytes:,} MB; --no-log-experiences drops it.")
        run.write("experiences_log.txt", columns)


def read_experiences(
    path: str | Path,
    widths: dict[str, int],
    sizes: Sizes,
    env_id: str,
    optional: tuple[str, ...] = (),
    env_kwargs: str | None = None,
) -> Iterator[dict[str, np.ndarray]]:
    """Blocks of (rows, width) arrays by name: float32, or float64 for observations that have more digits.

    An `optional` name may be missing or NaN, and is then NaN.
    """
    path = Path(path)
    source = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        source = dict(json.loads(path.with_name("args.json").read_text(encoding="utf-8"))["args"])
    cure = "give the same, or to use it anyway copy the log out of its run folder"
    if source.get("env_id", env_id) != env_id:  # two tasks can have the same sizes
        raise UsageError(f"{path} is in a run on {source['env_id']}, not {env_id}: {cure}")
    if env_kwargs and json.loads(source.get("env_kwargs", env_kwargs)) != json.loads(env_kwargs):
        raise UsageError(f"{path} is in a run with --env-kwargs {source['env_kwargs']}, not {env_kwargs}: {cure}")
    try:
        if path.suffix == ".npz":
            yield _trajectories(path, widths, sizes, optional)
            return
        with fileinput.hook_compressed(path, "r", encoding="utf-8-sig", errors="replace") as text:
            lines = _lines(text, 1_000_000 + 50 * sum(widths.values()), own=bool(source))
            yield from _blocks(lines, widths, sizes, optional)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error, ValueError) as error:
        raise UsageError(f"cannot prefill from {path}: {getattr(error, 'strerror', None) or error}") from None


def _trajectories(path: Path, widths: dict[str, int], sizes: Sizes, optional: tuple[str, ...]) -> dict[str, np.ndarray]:
    """A file of --save-trajectories, as one block."""
    columns = {}
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        if missing := [_ARRAYS.get(k, k) for k in widths if k not in optional and _ARRAYS.get(k) not in arrays]:
            raise ValueError(f"it has no array `{missing[0]}`: the arrays must be called {', '.join(_ARRAYS.values())}")
        count = arrays["rewards"].size
        for key, width in widths.items():
            name = _ARRAYS.get(key, key)
            values = arrays[name] if key in _ARRAYS else np.full((count, width), np.nan)
            images = values.ndim > 2 and key != "a"  # whose axes are in another order than a flattened picture's
            if not count or values.shape[:1] != (count,) or values.size != count * width or images:
                raise ValueError(f"`{name}` has shape {values.shape}, and this run needs ({count or 'steps'}, {width})")
            columns[key] = _narrowed(key, values.reshape(count, width).astype(float))
            _require_valid(key, columns[key], sizes, optional, [f"row {n} of `{name}`" for n in range(count)])
    say(f"Prefilled {count:,} transitions.")
    return columns


def _narrowed(key: str, values: np.ndarray) -> np.ndarray:
    """As float32; but not a column of observations that is more than float32 numbers printed to nine digits."""
    with np.errstate(over="ignore"):  # too large for float32 is refused later, as infinite
        single = values.astype(np.float32)
    if key not in ("o", "o2") or not np.isfinite(single).all():
        return single
    merged = (np.diff(np.sort(values, 0), axis=0) > 0) & (np.diff(np.sort(single, 0), axis=0) == 0)
    precise = merged.any(0) | ~np.isclose(single, values, rtol=5e-9, atol=0).all(0)
    return np.where(precise, values, single) if precise.any() else single


def _require_valid(
    key: str, values: np.ndarray, sizes: Sizes, optional: tuple[str, ...], rows: list[str], names: Sequence[str] = ()
) -> None:
    good, expected = np.isfinite(values) | (np.isnan(values) & (key in optional)), "a finite number"
    if key == "d":
        good, expected = (values == 0) | (values == 1), "0 or 1"
    elif key == "a":
        slack = 1e-3 * np.subtract(sizes.high, sizes.low) + 1e-6 * np.abs(sizes.high)  # for rounded copies
        good, expected = (values >= sizes.low - slack) & (values <= sizes.high + slack), "inside the bounds"
    for row, column in np.argwhere(~good)[:1]:
        where = f"{rows[row]}, column {names[column]}" if names else rows[row]
        raise ValueError(f"{where}: {values[row, column]} is not {expected}. Mend it, or use another log")


def _lines(text: IO[str], limit: int, own: bool) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(limit), ""), 1):
        if len(line) == limit:
            raise ValueError(f"line {number} passes the limit of {limit:,} characters: is this a log?")
        if own and not line.endswith("\n"):  # a run ends each line, so this one may stop in the middle of a number
            say(f"Dropping line {number} of the log, the last: it was cut short.")
        else:
            yield number, line


def _blocks(
    lines: Iterator[tuple[int, str]], widths: dict[str, int], sizes: Sizes, optional: tuple[str, ...]
) -> Iterator[dict[str, np.ndarray]]:
    delimiter, header = _find_header(lines)
    wanted = _find_columns(header, widths, optional)
    names = [name for group in wanted.values() for name in group]
    rows, count = _rows(lines, delimiter, header, [header.index(name) for name in names]), 0
    while block := list(itertools.islice(rows, _BLOCK)):
        table = np.array([values for _, values in block])
        columns = {key: np.full((len(block), width), np.nan, np.float32) for key, width in widths.items()}
        for key, group in wanted.items():
            columns[key] = _narrowed(key, table[:, [names.index(name) for name in group]])
            _require_valid(key, columns[key], sizes, optional, [f"line {number}" for number, _ in block], group)
        count += len(block)
        yield columns
    if not count:
        raise ValueError("it has a header but no transitions")
    say(f"Prefilled {count:,} transitions.")


def _find_header(lines: Iterator[tuple[int, str]]) -> tuple[str, list[str]]:
    for _, line in itertools.islice(lines, 50):  # titles and blank lines may come first
        text = line.rstrip("\n").removeprefix("# ")  # as np.savetxt begins its header
        for delimiter in "\t,;| ":
            header = [cell.strip(" \"'").lower() for cell in next(csv.reader([text], delimiter=delimiter), [])]
            if len({"o_0", "a_0", "r", "o2_0", "d"} & set(header)) >= 3:
                return delimiter, header
    missing = "it has no header with o_0, a_0, r, o2_0 and d between tabs, commas, semicolons or spaces"
    raise ValueError(f"{missing}. If it is UTF-16, save it as UTF-8; if it is gzip, end its name with .gz")


def _find_columns(header: list[str], widths: dict[str, int], optional: tuple[str, ...]) -> dict[str, list[str]]:
    wanted = {}
    for key, width in widths.items():
        names = [key] if key in _SCALARS else [f"{key}_{i}" for i in range(width)]
        found = [name for name in header if re.fullmatch(key if key in _SCALARS else rf"{key}_\d+", name)]
        if sorted(found) == sorted(names):
            wanted[key] = names
        elif len(found) > len(set(found)):
            raise ValueError(f"the header has column {max(found, key=found.count)} twice: remove one")
        elif found or key not in optional:
            odd = sorted(set(names) ^ set(found))[0]
            raise ValueError(
                f"column {odd} is {'missing' if odd in names else 'one too many'}: the header has {len(found)} `{key}` "
                f"columns and this run needs {width}. Is the log from another environment or script?"
            )
    return wanted


def _rows(
    lines: Iterator[tuple[int, str]], delimiter: str, header: list[str], places: list[int]
) -> Iterator[tuple[int, list[float]]]:
    for number, line in lines:
        text = line.rstrip("\n")
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=delimiter == " "), [])
        if not text.strip(delimiter + ' "\x1a'):
            continue
        if text == line and (len(cells) < len(header) or not cells[max(places)]):
            say(f"Dropping line {number} of the log, the last: it was cut short.")
            continue
        if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"line {number} has {len(cells)} cells and the header {len(header)}: mend or remove it")
        try:
            yield number, [float(cells[place]) for place in places]
        except ValueError:
            if [cell.strip().lower() for cell in cells] != header:  # logs that were joined repeat their header
                yield number, [_number(cells[place], f"line {number}, column {header[place]}") for place in places]


def _number(cell: str, where: str) -> float:
    """A decimal comma is refused, not guessed at: in such a file 1.234 can mean 1234."""
    try:
        return float(_WORDS.get(cell.strip().lower(), cell))
    except ValueError:
        cure = "save the file with decimal points and no thousands separators" if "," in cell else "mend or remove it"
        raise ValueError(f"{where}: '{cell}' is not a number: {cure}") from None

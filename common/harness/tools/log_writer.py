"""Writing an experience log: named arrays, each with a row for each environment, as columns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from common.harness.envs.vector import Step
from common.harness.errors import say
from common.harness.runs.run import Run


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
            columns[key] = (
                single if columns[key].dtype == np.float32 or (single == columns[key]).all() else columns[key]
            )
        columns |= {"d": step.terminated, "Time": run.seconds, "truncated": step.truncated, "env": envs, **(last or {})}
        if numbers[0] == 0:
            row_bytes = 11 * (sum(map(np.size, columns.values())) // len(envs)) - 30
            megabytes = math.ceil(row_bytes * run.budget / 1e6)
            say(f"experiences_log.txt will grow to about {megabytes:,} MB; --no-log-experiences drops it.")
        run.write("experiences_log.txt", columns)

"""The layout of the off-policy scripts' logs: named arrays, each with a row for each environment, as columns."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from common.harness.device import to_host
from common.harness.experience import announce_log
from common.harness.run import Run
from common.harness.vector import Step

_MEASURES = ("unc", "q_pred", "q_post", "rnd_error")


class ExperienceLog:
    """An array that is (envs, n) becomes the columns name_0 … name_n-1, unless `_names` has others for it."""

    def __init__(self, run: Run, steps_per_epoch: int, with_covariance: bool = False) -> None:
        self._run, self._steps_per_epoch, self._with_covariance = run, steps_per_epoch, with_covariance

    def write(self, arrays: Mapping[str, Any], step: Step, **more: Any) -> None:
        """Append the environments' last step to experiences_log.txt, with `more` at the end of each row."""
        run, envs = self._run, np.arange(len(step.reward))
        numbers = run.step - len(envs) + envs
        columns: dict[Any, Any] = {"Epoch": numbers // self._steps_per_epoch, "Step": numbers}
        columns |= {key: arrays[key] for key in ("o", "a", "a_mu", "a_alpha", "a_beta", "r", "o2") if key in arrays}
        columns |= {_names(key, np.shape(array)[1:]): array for key, array in arrays.items() if key not in ("d", "cov")}
        columns |= {"d": step.terminated, "Time": run.seconds, "truncated": step.truncated, "env": envs}
        if self._with_covariance:
            columns |= _covariance_columns(arrays["cov"], "")
        if numbers[0] == 0:
            announce_log(sum(map(np.size, columns.values())) // len(envs) - 5, run._args.total_timesteps)
        run.write("experiences_log.txt", columns | more)

    def write_tracked(self, arrays: Mapping[str, Any]) -> None:
        """Append a row to dropout_uncertainty.txt. These arrays have a row for each tracked observation."""
        arrays, step = to_host(arrays), self._run.step
        columns: dict[Any, Any] = {"Epoch": step // self._steps_per_epoch, "Step": step, **self.tracked_columns(arrays)}
        for j, cov in enumerate(arrays["cov"] if self._with_covariance else ()):
            columns |= _covariance_columns(cov[None], f"Obs{j}_")
        self._run.write("dropout_uncertainty.txt", columns)

    @staticmethod
    def no_measures(envs: int, act_dim: int, samples: int) -> dict[str, np.ndarray]:
        shapes = zip((*_MEASURES, "cov"), ([act_dim], [2], [samples, 2], [2], [act_dim, act_dim]), strict=True)
        return {name: np.full([envs, *shape], np.nan, np.float32) for name, shape in shapes}

    @staticmethod
    def measure_columns(measures: Mapping[str, Any]) -> dict[str, np.ndarray]:
        arrays = to_host(measures)
        columns = {"unc": arrays["unc"]}
        for key in _MEASURES[1:]:
            array = arrays[key]
            columns.update(zip(_names(key, array.shape[1:]), array.reshape(len(array), -1).T, strict=True))
        return columns

    @staticmethod
    def tracked_columns(measures: Mapping[str, Any]) -> dict[str, Any]:
        arrays = to_host(measures)
        row: dict[str, Any] = {}
        for j, (truth, guess) in enumerate(zip(arrays["rnd_t"], arrays["rnd_p"], strict=True)):
            row[f"Obs{j}_unc"] = arrays["unc"][j : j + 1]
            for i in range(len(truth)):
                row |= {f"Obs{j}_rnd_t_{i}": truth[i], f"Obs{j}_rnd_p_{i}": guess[i]}
            row[f"Obs{j}_rnd_error"] = np.linalg.norm(truth - guess)
        return row


@cache
def _names(key: str, shape: tuple[int, ...]) -> str | tuple[str, ...]:
    if key == "q_pred":  # (critics,)
        return tuple(f"q{i + 1}_pred" for i in range(shape[0]))
    if key == "q_post":  # (samples, critics)
        return tuple(f"q{i + 1}_post_{k}" for k, i in np.ndindex(shape))
    return ("rnd_e_act", "rnd_e_cri") if key == "rnd_error" else key


def _covariance_columns(cov: np.ndarray, prefix: str) -> dict[tuple[str, ...], np.ndarray]:
    names, rows, columns = _above_diagonal(cov.shape[-1], prefix)
    return {names: cov[:, rows, columns]}


@cache
def _above_diagonal(size: int, prefix: str) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    rows, columns = np.triu_indices(size, 1)
    return tuple(f"{prefix}cov_{i}_{j}" for i, j in zip(rows, columns, strict=True)), rows, columns

"""What a run tells as it goes: its episodes and metrics, to its folder, the terminal and Weights & Biases."""

import math
import time
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, SupportsFloat

import numpy as np
import torch

from common.harness.compiling import working_clock
from common.harness.device import to_host
from common.harness.envs.spaces import Sizes
from common.harness.errors import TrainingError, import_extra, in_notebook, say
from common.harness.flags import RunArgs, flags_of, note_idle
from common.harness.runs.evaluation import Played
from common.logger import Episode, Logger

with warnings.catch_warnings(action="ignore"):  # in a notebook without ipywidgets the bar is text, which will do
    from tqdm.auto import tqdm

_EVAL = ["step", "mean_return", "std_return", "episodes", "seconds", "cut"]


def success_rate(outcomes: Sequence[float | None]) -> float | None:
    """Of episodes' `is_success`. One that does not report it has failed, unless none does."""
    if outcomes.count(None) == len(outcomes):
        return None
    return sum(map(bool, outcomes)) / len(outcomes)


def score(value: float, decimals: str) -> str:
    """In the format `decimals`, unless that would hide its digits."""
    return f"{value:.3g}" if 0 < abs(value) < 1 else f"{value:{decimals}}"


def cut_notice(episode: Played) -> str:
    return f"An episode was cut at {episode.length:,} steps, as it may never end: see --max-episode-steps."


def describe_network(sizes: Sizes, kind: str) -> str:
    inputs = f"{sizes.obs_dim:,} input{'s' * (sizes.obs_dim > 1)}"
    network = f"CNN on {'×'.join(map(str, sizes.obs_shape))}" if sizes.image else f"{kind} on {inputs}"
    actions = f"{sizes.act_dim:,} {'discrete' if sizes.discrete else 'continuous'} action{'s' * (sizes.act_dim > 1)}"
    parts = f" in {len(sizes.choices)} parts" if sizes.choices[1:] else ""
    return f"Network: {network}, for {actions}{parts}{', with masks' * sizes.masked}."


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread that outlives the run


class Progress:
    """The progress bar, or a line every half minute without a terminal or notebook. Compiling counts in neither."""

    def __init__(self, step: int, budget: int) -> None:
        self.returns: deque[float] = deque(maxlen=20)
        self._first_step, self._budget = step, budget
        self._started = self._said = working_clock()
        layout = "{percentage:3.0f}%|{bar}| {desc}"  # tqdm's own pace would count the compile
        self.bar = _Bar(total=budget, initial=step, bar_format=layout, disable=False if in_notebook() else None)

    def pace(self, step: int) -> float:
        """Steps per second since this process took up the run."""
        return (step - self._first_step) / max(working_clock() - self._started, 1e-6)

    def show(self, step: int) -> None:
        now = working_clock()
        if now < self._said + (30 if self.bar.disable else 0.1) and (self.bar.disable or step < self._budget):
            return
        self._said = now
        pace = self.pace(step)
        left = tqdm.format_interval(max(0, self._budget - step) / pace)
        recent = f"return {score(fmean(self.returns), ',.1f')}" if self.returns else "no episode finished yet"
        line = f"step {step:,} of {self._budget:,}, {pace:,.0f}/s, {left} left, {recent}"
        if self.bar.disable:
            say(line)
        else:
            self.bar.n = min(step, self._budget)
            self.bar.set_description_str(line)


class Journal:
    def __init__(self, args: RunArgs) -> None:
        self._args = args
        if not args.track:
            note_idle(args, "without --track", "wandb_*")
        self._wandb = import_extra("wandb", "wandb") if args.track else None
        self._callers_run = self._wandb and self._wandb.run
        self.started = self._flushed = time.monotonic()
        self.successes: deque[float | None] = deque(maxlen=100)  # `is_success` of the last episodes
        self.failed = False
        self._logged = 0  # the step of the last metrics

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 3)

    def open(self, logger: Logger, folder: Any, step: int, finished: bool) -> None:
        self.logger, self.progress = logger, Progress(step, self._args.total_timesteps)
        logger.header("episodes.tsv", ["step", "env", "return", "length", "seconds"])
        if not (folder / "eval.tsv").exists() or not finished:
            logger.header("eval.tsv", _EVAL)
        if self._wandb:
            where = dict(project=self._args.wandb_project_name, entity=self._args.wandb_entity, dir=folder)
            config = flags_of(self._args)
            logger.mirror = self._callers_run or self._wandb.init(name=folder.name, config=config, **where)
            logger.mirror.define_metric("*", step_metric="global_step")

    def close(self) -> None:
        if self._callers_run:  # which is the caller's to finish
            self.logger.mirror = None
        self.progress.bar.close()
        self.logger.close(self.failed)

    def episodes(self, episodes: Sequence[Episode], now: int) -> None:
        if episodes:
            columns = dict(zip(("step", "env", "return", "length"), zip(*episodes, strict=True), strict=False))
            self.logger.rows("episodes.tsv", columns | {"seconds": self.seconds})
        for step, _, total, length, info in episodes:
            self.progress.returns.append(total)
            self.successes.append(info.get("is_success"))
            values = {"charts/episodic_return": total, "charts/episodic_length": length}
            values |= {f"info/{key}": info[key] for key in self._args.log_info if key in info}
            if (rate := success_rate(self.successes)) is not None:
                values["charts/success_rate"] = rate
            self.logger.scalars(step, values)
        self.progress.show(now)
        if time.monotonic() > self._flushed + 1:
            self._flushed = time.monotonic()
            self.logger.flush()

    def metrics(self, metrics: Mapping[str, SupportsFloat], step: int, device: torch.device) -> None:
        there = {k: v.reshape(()) for k, v in metrics.items() if torch.is_tensor(v) and v.device.type == device.type}
        values = {tag: float(value) for tag, value in {**metrics, **to_host(there)}.items()}
        for tag, value in values.items():
            if tag.startswith("losses/") and not math.isfinite(value):
                raise TrainingError(f"non-finite {tag} at step {step}: scale the rewards or lower the learning rate")
        if self._logged != step:
            self._logged, values["charts/SPS"] = step, self.progress.pace(step)
        self.logger.scalars(step, values)

    def evaluation(self, episodes: list[Played], step: int) -> float:
        returns = [episode.total for episode in episodes]
        mean, std, cut = float(np.mean(returns)), float(np.std(returns)), int(episodes[-1].cut)
        self.logger.rows("eval.tsv", dict(zip(_EVAL, (step, mean, std, len(returns), self.seconds, cut), strict=True)))
        self.logger.scalars(step, {"eval/episodic_return": mean})
        line = f"step {step:,}: evaluation return {score(mean, ',.1f')} ± {score(std, ',.1f')}"
        if (rate := success_rate([episode.info.get("is_success") for episode in episodes])) is not None:
            self.logger.scalars(step, {"eval/success_rate": rate})
            line += f", success rate {rate:.0%}"
        say(line + f". {cut_notice(episodes[-1])}" * cut)
        return mean

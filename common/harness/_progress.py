"""The progress bar, or a line every half minute where there is no terminal. Compiling counts in neither."""

from collections import deque
from statistics import fmean

from tqdm import tqdm

from common.harness._compile import working_clock
from common.harness.errors import say


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread that outlives the run


class Progress:
    def __init__(self, step: int, budget: int) -> None:
        self.returns: deque[float] = deque(maxlen=20)
        self._first_step, self._budget = step, budget
        self._started = self._said = working_clock()
        layout = "{percentage:3.0f}%|{bar}| {desc}"  # tqdm's own pace would count the compile
        self._bar = _Bar(total=budget, initial=step, bar_format=layout, disable=None)

    def pace(self, step: int) -> float:
        """Steps per second since this process took up the run."""
        return (step - self._first_step) / max(working_clock() - self._started, 1e-6)

    def show(self, step: int) -> None:
        now = working_clock()
        if now < self._said + (30 if self._bar.disable else 0.1) and (self._bar.disable or step < self._budget):
            return
        self._said = now
        pace = self.pace(step)
        left = tqdm.format_interval(max(0, self._budget - step) / pace)
        recent = f"return {fmean(self.returns):,.1f}" if self.returns else "no episode finished yet"
        line = f"step {step:,} of {self._budget:,}, {pace:,.0f}/s, {left} left, {recent}"
        if self._bar.disable:
            say(line)
        else:
            self._bar.n = min(step, self._budget)
            self._bar.set_description_str(line)

    def close(self) -> None:
        self._bar.close()

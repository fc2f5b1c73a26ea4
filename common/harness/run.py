"""One training run: its step count, progress, logs and checkpoints, and the signals that stop it."""

import dataclasses
import errno
import math
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self, SupportsFloat

import numpy as np
import torch

from common.harness._progress import Progress
from common.harness.checkpoint import load_checkpoint, load_weights, portable, save_checkpoint
from common.harness.device import get_random_state, pick_device, seed_everything, set_random_state
from common.harness.env import Sizes
from common.harness.errors import TrainingError, import_extra, say
from common.harness.flags import RunArgs
from common.harness.folder import check_unused, choose_folder, lock_folder, script_of, write_record
from common.harness.play import Policy, check_rendering, check_sizes, evaluate
from common.logger import Episode, Logger

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WEIGHTS = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


class Run:
    """Nothing is written before `keep`, so a run that is refused leaves no trace."""

    def __init__(self, args: RunArgs, algorithm: str) -> None:
        self._args, self._algorithm, self._exit = args, algorithm, ExitStack()
        self.folder, self.step, self.resumed = choose_folder(args, algorithm), 0, False
        self._stride = self._signal = 0  # the steps of the last iteration; the signal that asked us to stop
        self._started = self._flushed = time.monotonic()
        self._logged = 0  # the step of the last `log`
        check_unused(self.folder, bool(args.resume))
        self._wandb = import_extra("wandb", "wandb") if args.track else None
        check_rendering(args)
        self.device = pick_device(args)

    def __enter__(self) -> Self:
        self._locked = self.folder.exists()
        if self._locked:
            self._exit.callback(lock_folder(self.folder).release)
        self.resumed = (self.folder / "checkpoint.pt").exists()
        self._exit.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self._args.threads)
        seed_everything(self._args.seed)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self._exit.close()
        except OSError as closing_error:
            error = error or closing_error
            if error is closing_error and closing_error.errno not in _DISK_FULL:
                raise
        if isinstance(error, OSError) and error.errno in _DISK_FULL:
            raise TrainingError(f"cannot write to {self.folder} ({error.strerror}): make room, then --resume") from None

    def keep(self, sizes: Sizes, **objects: Any) -> None:
        """Start the run. The objects (tensors, or anything with a `state_dict`) are saved, and restored on a resume."""
        self._sizes, self._kept = sizes, objects
        if not self._locked:
            self._exit.callback(lock_folder(self.folder).release)
            check_unused(self.folder, resuming=False)  # another process may have taken it meanwhile
        logs = self._restore() if self.resumed else {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._exit.callback(signal.signal, number, signal.signal(number, self._on_signal))
        if not self.finished:
            write_record(self.folder, self._args, self._algorithm, self.device, self.step)
        self._logger = Logger(self.folder, self.step, logs)
        self._exit.callback(self._logger.close)
        self._logger.header("episodes.tsv", ["step", "env", "return", "length", "seconds"])
        self._logger.header("eval.tsv", ["step", "mean_return", "std_return", "episodes", "seconds"])
        if self._wandb:
            config = dataclasses.asdict(self._args)
            self._logger.mirror = self._wandb.init(name=self.folder.name, dir=self.folder, config=config)
            self._logger.mirror.define_metric("*", step_metric="global_step")
        say(f"Run folder: {self.folder}" + (f", resumed at step {self.step:,}" if self.resumed else ""))
        if "envs" in objects:
            say(f"Learning on {self.device}, with {objects['envs']}.")
        if self.finished:
            say("This run has spent its budget: raise --total-timesteps to go on.")
        elif self.resumed:
            self._save()  # the flags that were given anew, a larger budget above all, must outlive an early kill
        self._progress = Progress(self.step, self._args.total_timesteps)
        self._exit.callback(self._progress.close)

    @property
    def finished(self) -> bool:
        """Whether another iteration like the last would pass the budget."""
        return self.step + self._stride > self._args.total_timesteps

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)

    def advance(self, steps: int, episodes: Iterable[Episode]) -> None:
        """Count one iteration's steps and log the episodes that ended in it."""
        self.step, self._stride = self.step + steps, steps
        if self.step > self._args.total_timesteps:
            say(f"The last iteration took {steps:,} steps, which passes the budget: the run ends at {self.step:,}.")
        for step, env, total, length in episodes:
            self._progress.returns.append(total)
            row = {"step": step, "env": env, "return": total, "length": length, "seconds": self.seconds}
            self.write("episodes.tsv", row)
            self._logger.scalars(step, {"charts/episodic_return": total, "charts/episodic_length": length})
        self._progress.show(self.step)
        if (now := time.monotonic()) > self._flushed + 1:
            self._flushed = now
            self._logger.flush()

    def every(self, steps: int) -> bool:
        """Whether the last iteration reached a multiple of `steps`. Never, for 0."""
        return steps > 0 and self.step // steps > (self.step - self._stride) // steps

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Write to TensorBoard. This is where the host waits for the device."""
        values = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in values.items():
            if tag.startswith("losses/") and not math.isfinite(value):
                raise TrainingError(f"non-finite {tag} at step {self.step}: scale the rewards or lower the step size")
        if self._logged != self.step:
            self._logged, values["charts/SPS"] = self.step, self._progress.pace(self.step)
        self._logger.scalars(self.step, values)

    def write(self, table: str, columns: dict[str, Any]) -> None:
        """Append rows to a table in the run folder. A (rows, n) array or tensor makes columns name_0 … name_n-1."""
        arrays = {k: v.detach().cpu().numpy() if isinstance(v, torch.Tensor) else v for k, v in columns.items()}
        self._logger.rows(table, arrays)

    def end_iteration(self, policy: Policy) -> None:
        """Evaluate and save if it is time, and stop if a signal has come. Call this last in an iteration."""
        if self.evaluation_due():
            self.evaluate(policy)
        self.save_if_due()

    def evaluation_due(self) -> bool:
        return self.finished or self.every(self._args.eval_every)

    def evaluate(self, policy: Policy) -> None:
        """Play --episodes episodes and log their returns."""
        try:
            returns = evaluate(policy, self._sizes, self._args, self.folder, self.step)
        except Exception:  # the training so far is sound: it must not be lost with the evaluation
            self._save()
            raise
        mean, std = float(np.mean(returns)), float(np.std(returns))
        row = dict(step=self.step, mean_return=mean, std_return=std, episodes=len(returns), seconds=self.seconds)
        self.write("eval.tsv", row)
        self._logger.scalars(self.step, {"eval/episodic_return": mean})
        say(f"step {self.step:,}: evaluation return {mean:,.1f} ± {std:,.1f}")

    def save_if_due(self) -> None:
        """Call this last in an iteration. It is also where a signal stops the run."""
        stop = self._signal
        if stop or self.finished or self.every(self._args.checkpoint_every):
            self._save()
        if stop:
            command = ["python", str(script_of(self._args) or f"{self._algorithm}.py"), "--resume", str(self.folder)]
            say(f"Stopped and saved at step {self.step:,}. To go on: {shlex.join(command)}")
            sys.exit(128 + stop)

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _save(self) -> None:
        state = {}
        for name, kept in self._kept.items():
            state[name] = portable(kept if isinstance(kept, torch.Tensor) else kept.state_dict(), name)
            if isinstance(kept, _WEIGHTS) and not _finite(state[name]):
                raise TrainingError(f"non-finite {name} at step {self.step}: scale the rewards or lower the step size")
        checkpoint = {
            "algorithm": self._algorithm,
            "args": dataclasses.asdict(self._args),
            "sizes": dataclasses.asdict(self._sizes),
            "step": self.step,
            "stride": self._stride,
            "seconds": self.seconds,
            "logs": self._logger.sync(),
            "random": get_random_state(self.device),
            "state": state,
        }
        save_checkpoint(self.folder / "checkpoint.pt", checkpoint)
        if self._args.keep_checkpoints:
            save_checkpoint(self.folder / f"checkpoint_{self.step}.pt", checkpoint)

    def _restore(self) -> dict[str, int]:
        checkpoint = load_checkpoint(self.folder, self._algorithm)
        check_sizes(Sizes(**checkpoint["sizes"]), self._sizes, self._args)
        for name, kept in self._kept.items():
            if (state := checkpoint["state"].get(name)) is None:
                if isinstance(kept, torch.Tensor) or kept.state_dict():
                    say(f"The checkpoint has no `{name}`: it starts afresh.")
            elif isinstance(kept, _WEIGHTS):
                load_weights(kept, state)
            else:
                kept.load_state_dict(state)
        set_random_state(checkpoint["random"], self.device)
        self.step, self._stride = checkpoint["step"], checkpoint["stride"]
        self._started -= checkpoint["seconds"]
        return dict(checkpoint["logs"])


def _finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(map(_finite, state.values()))
    return not isinstance(state, torch.Tensor) or bool(state.isfinite().all())

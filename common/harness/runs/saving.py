"""What a run keeps, and its saves: the checkpoint, the best policy, and the bookmark of the last whole iteration."""

import copy
import dataclasses
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from common.harness.envs.spaces import Sizes
from common.harness.errors import UsageError
from common.harness.flags import RunArgs, VectorArgs, flags_of
from common.harness.runs.checkpoint import load_checkpoint, save_checkpoint
from common.harness.runs.state import state_of, watch_variables
from common.harness.signals import pending
from common.logger import Logger, set_aside

_BYTES_PER_STEP = 100_000  # copying so many takes less time than a step


class Saver:
    def __init__(self, folder: Path, args: RunArgs, algorithm: str) -> None:
        self._folder, self._args, self._algorithm = folder, args, algorithm
        self.kept: dict[str, Any] = {}
        self.step = 0  # of the last checkpoint
        self.best: dict[str, Any] | None = None  # the step, return and state of the best evaluation
        self.bookmark: dict[str, Any] = {}  # parts of a checkpoint as the last iteration left them
        self._too_large = False  # whether what is kept has outgrown a bookmark

    def keep(self, sizes: Sizes, objects: dict[str, Any], caller: FrameType) -> None:
        if self.kept and (new := objects.keys() - self.kept.keys()):
            raise UsageError(f"a resume restores only what the first run.keep names: give it `{min(new)}` too")
        self.sizes, self.kept = sizes, self.kept | objects
        if objects and "agent" not in self.kept:
            raise UsageError("run.keep needs the policy as agent=…, which is what best.pt and --play take")
        self._check_variables = watch_variables(self.kept, caller)

    def state(self, step: int) -> dict[str, Any]:
        self._check_variables()
        return state_of(self.kept, step)

    def save(self, progress: dict[str, Any]) -> None:
        step, pending.saving = progress["step"], True
        try:
            checkpoint = progress | {"state": progress.get("state") or self.state(step), "best": self.best}
            self._write("checkpoint.pt", checkpoint)
            self.step = step
            if self._args.keep_checkpoints:
                self._write(f"checkpoint_{step}.pt", checkpoint)
        finally:
            pending.saving = False

    def set_bookmark(self, step: int, stride: int, random: dict[str, Any], logger: Logger) -> None:
        """Note what a rollout that is cut short goes back to. Where no state is copied, a signal waits for its end."""
        one_step = isinstance(self._args, VectorArgs) and stride <= self._args.num_envs  # which fails as a whole
        self.bookmark = {"random": random} if one_step else {}
        if stride and not (one_step or self._too_large):
            state = self.state(step)
            size = sum(tensor.nbytes for tensor in filter(torch.is_tensor, tree_leaves(state)))
            self._too_large = size > _BYTES_PER_STEP * stride
            if not self._too_large:
                state = tree_map_only(torch.Tensor, torch.clone, state)
                self.bookmark = {"random": random, "state": state, "logs": logger.marks()}
        pending.waits = stride > 0 and "state" not in self.bookmark

    def offer_best(self, step: int, mean_return: float) -> None:
        if "agent" in self.kept and (not self.best or mean_return >= self.best["mean_return"]):
            policy = {name: part for name, part in self.kept.items() if name in ("agent", "scaler")}
            self.best = {"step": step, "mean_return": mean_return, "state": copy.deepcopy(state_of(policy, step))}
            self._write("best.pt", self.best)

    def restore_best(self) -> None:
        """After a kill best.pt may be ahead of the checkpoint."""
        with suppress(UsageError):
            if self.best and load_checkpoint(self._folder / "best.pt", self._algorithm)["step"] == self.best["step"]:
                return
        set_aside(self._folder / "best.pt")
        if self.best:
            self._write("best.pt", self.best)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        about = {"algorithm": self._algorithm, "args": flags_of(self._args), "sizes": dataclasses.asdict(self.sizes)}
        save_checkpoint(self._folder / name, about | content)

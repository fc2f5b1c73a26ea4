"""--export: a policy as a file that runs with nothing of ours installed."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.harness.checkpoint import _require_new_file, atomic
from common.harness.env import Sizes
from common.harness.errors import UsageError, import_extra, say


class _Policy(torch.nn.Module):
    """Raw observations in, actions within the bounds out. It holds the method, so the file gets no critic."""

    def __init__(self, for_export: Callable[[Tensor], Tensor], sizes: Sizes) -> None:
        super().__init__()
        self.for_export, self.sizes = for_export, sizes

    def forward(self, obs: Tensor) -> Tensor:
        actions = self.for_export(obs)
        if self.sizes.discrete:
            return actions
        low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (self.sizes.low, self.sizes.high))
        actions = actions.double()
        if self.sizes.bounded:
            actions = (high + low) / 2 + (high - low) / 2 * actions
        return actions.maximum(low).minimum(high).float()


def export(agent: Any, path: Path) -> None:
    _require_new_file(path, "--export", ".pt2", ".onnx")
    if path.suffix == ".onnx":
        import_extra("onnxscript", "onnx")
    if not hasattr(agent, "for_export"):
        raise UsageError("this script's Agent has no `for_export`: copy the method from the script that it came from")
    sizes = agent.sizes
    generator = np.random.default_rng(0)
    shape = (8, *sizes.obs_shape)
    obs = generator.integers(256, size=shape, dtype=np.uint8) if sizes.image else generator.standard_normal(shape, "f")
    example = (torch.from_numpy(obs),)
    policy = _Policy(agent.cpu().requires_grad_(False).for_export, sizes).eval()
    program = torch.export.export(policy, example, dynamic_shapes=[{0: torch.export.Dim("batch")}])

    expected = agent.act(obs) if sizes.discrete else agent.act(obs).clip(sizes.low, sizes.high)
    if not np.allclose(program.module()(*example), expected, rtol=0, atol=1e-4 * max(1, np.abs(expected).max())):
        raise UsageError("this script's `for_export` and `act` give different actions: make the same change in both")
    try:
        with atomic(path) as file:
            if path.suffix == ".pt2":
                torch.export.save(program, file)
            else:
                file.write(_as_onnx(program))
    except (OSError, RuntimeError) as error:  # torch wraps its own failures, a failed write among them
        raise UsageError(f"cannot export to {path}: {str(error).strip().splitlines()[0]}") from None
    say(f"Exported to {path}: it takes {obs.dtype} observations of shape (batch, {str(list(shape[1:]))[1:-1]}).")


def _as_onnx(program: torch.export.ExportedProgram) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the torchvision operators that it lacks
    with warnings.catch_warnings(action="ignore"):
        model: Any = torch.onnx.export(program, input_names=["obs"], output_names=["actions"], verbose=False)
    return bytes(model.model_proto.SerializeToString())

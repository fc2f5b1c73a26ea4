"""--export: a policy as a file that runs with nothing of ours installed."""

import io
import logging
import warnings
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.harness.envs.spaces import Sizes
from common.harness.errors import UsageError, import_extra, say
from common.harness.files import atomic, require_new_file


class _Policy(torch.nn.Module):
    """Raw observations in, actions within the bounds out. It holds the method, so the file gets no critic."""

    def __init__(self, for_export: Callable[[Tensor], Tensor], sizes: Sizes) -> None:
        super().__init__()
        self.for_export, self.sizes = for_export, sizes

    def forward(self, obs: Tensor) -> Tensor:
        actions = self.for_export(obs)
        if self.sizes.discrete:
            return actions
        actions = actions.double()
        if self.sizes.bounded:
            middle, radius = map(torch.tensor, self.sizes.middle_and_radius)
            actions = middle + radius * actions
        low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (self.sizes.low, self.sizes.high))
        return actions.maximum(low).minimum(high).float()


def export(agent: Any, path: Path) -> None:
    require_new_file(path, "--export", ".pt2", ".onnx")
    if path.suffix == ".onnx":
        import_extra("onnxscript", "onnx")
    if not hasattr(agent, "for_export"):
        raise UsageError("this script's Agent has no `for_export`: copy the method from the script that it came from")
    sizes = agent.sizes
    generator = np.random.default_rng(0)
    shape = (8, *sizes.obs_shape)
    obs = generator.integers(256, size=shape, dtype=np.uint8) if sizes.image else generator.standard_normal(shape, "f")
    if not np.array_equal(agent.act(obs), agent.act(obs)):
        raise UsageError("this script's `act` answers the same input differently: a file holds no memory or noise")
    example = (torch.from_numpy(obs),)
    program = _movable(_Policy(agent.cpu().requires_grad_(False).for_export, sizes).eval(), example)

    expected = agent.act(obs) if sizes.discrete else agent.act(obs).clip(sizes.low, sizes.high)
    if not np.allclose(program.module()(*example), expected, rtol=0, atol=1e-4 * max(1, np.abs(expected).max())):
        raise UsageError("this script's `for_export` and `act` give different actions: make the same change in both")
    try:
        content = _as_pt2(program) if path.suffix == ".pt2" else _as_onnx(program)
        with atomic(path) as file:  # from memory: torch's own writer aborts the process on a full disk
            file.write(content)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot export to {path}: {str(error).strip().splitlines()[0]}") from None
    say(f"Exported to {path}: it takes {obs.dtype} observations of shape (batch, {str(list(shape[1:]))[1:-1]}).")


def _movable(policy: _Policy, example: tuple[Tensor]) -> torch.export.ExportedProgram:
    """Its weights are buffers, which `.to(device)` moves, and nothing in it names a device or a source file."""
    shapes = [{0: torch.export.Dim("batch")}]
    traced: Any = torch.export.export(policy, example, dynamic_shapes=shapes).module(check_guards=False)
    for node in traced.graph.find_nodes(op="get_attr"):
        name = f"weight_{node.name}"
        traced.register_buffer(name, attrgetter(node.target)(traced).detach().clone())
        node.target = name
    traced.recompile()
    program = torch.export.export(traced, example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        if node.target is torch.ops.aten.to.device:
            node.target, node.args = torch.ops.aten.to.dtype, (node.args[0], *node.args[2:])
    program.graph_module.recompile()
    return program


def _as_pt2(program: torch.export.ExportedProgram) -> bytes:
    torch.export.save(program, content := io.BytesIO())
    return content.getvalue()


def _as_onnx(program: torch.export.ExportedProgram) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the torchvision operators that it lacks
    with warnings.catch_warnings(action="ignore"):
        model: Any = torch.onnx.export(program, input_names=["obs"], output_names=["actions"], verbose=False)
    return bytes(model.model_proto.SerializeToString())

"""--export: a policy as a file that runs with nothing of ours installed."""

import io
import json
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
from common.harness.errors import UsageError, first_line, import_extra, say
from common.harness.files import atomic, require_new_file
from common.stats import RunningUnits, observation_statistics, unit


class _Policy(torch.nn.Module):
    """Raw observations in, actions within the bounds out. It holds the method, so the file gets no critic."""

    def __init__(self, for_export: Callable[..., Tensor], sizes: Sizes, expected: np.ndarray) -> None:
        super().__init__()
        self.for_export, self.sizes, self.expected = for_export, sizes, expected
        bounds = np.array(sizes.low + sizes.high)
        exact = not len(sizes.narrow) and (bounds == bounds.astype(np.float32)).all() if sizes.low else True
        self.dtype = torch.float32 if exact else torch.float64  # or rounding could leave the bounds

    def forward(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        actions = self.for_export(obs) if mask is None else self.for_export(obs, mask.bool())
        sizes = self.sizes
        if sizes.discrete:
            actions = actions + torch.tensor(sizes.starts or 0)
        else:
            middle, radius = map(torch.tensor, sizes.middle_and_radius)
            actions = middle + radius * actions.double() if sizes.stretched else actions.double()
            bounds = torch.tensor([sizes.low, sizes.high], dtype=torch.float64)
            actions = actions.maximum(bounds[0]).minimum(bounds[1]).to(self.dtype)
        return actions.reshape(-1, *self.expected.shape[1:])


def export(agent: Any, path: Path) -> None:
    require_new_file(path, "--export", ".pt2", ".onnx")
    if path.suffix == ".onnx":
        import_extra("onnxscript", "onnx")
    if not hasattr(agent, "for_export"):
        raise UsageError("this script's Agent has no `for_export`: copy the method from the script that it came from")
    sizes = agent.sizes
    inputs = _examples(agent)
    expected = agent.act(**inputs)
    if not np.array_equal(expected, agent.act(**inputs)):
        raise UsageError("this script's `act` answers the same input differently: a file holds no memory or noise")
    example = tuple(map(torch.from_numpy, inputs.values()))
    program = _movable(_Policy(agent.cpu().requires_grad_(False).for_export, sizes, expected).eval(), example)

    tolerance = 0 if sizes.discrete else 1e-4 * sizes.middle_and_radius[1].reshape(expected.shape[1:])
    if not np.allclose(program.module()(*example), expected, rtol=1e-6 if sizes.discrete else 1e-5, atol=tolerance):
        raise UsageError("this script's `for_export` and `act` give different actions: make the same change in both")
    text = json.dumps([dict(zip(("key", "start", "stop", "encoding"), part, strict=True)) for part in sizes.layout])
    try:
        content = io.BytesIO()  # torch's own writer aborts the process on a full disk
        if path.suffix == ".pt2":
            torch.export.save(program, content, extra_files={"layout": text})
        else:
            content.write(_as_onnx(program, list(inputs), text))
        with atomic(path) as file:
            file.write(content.getvalue())
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot export to {path}: {first_line(error)}") from None
    takes = (f"`{k}`, {v.dtype} of shape (batch, {str(list(v.shape[1:]))[1:-1]})" for k, v in inputs.items())
    say(f"Exported to {path}. It takes {', and '.join(takes)}.")
    for key, start, stop, encoding in () if sizes.image else sizes.layout:
        say(f"  [{start}:{stop}] {key}, {encoding}")


def _examples(agent: Any) -> dict[str, np.ndarray]:
    """Observations like those that the agent has seen, in float64 if float32 could not resolve them; and masks."""
    generator, sizes = np.random.default_rng(0), agent.sizes
    shape, mean, std = (8, *sizes.obs_shape), np.zeros(sizes.obs_shape), np.ones(sizes.obs_shape)
    if isinstance(stats := observation_statistics(agent), RunningUnits):
        mean, std = stats.unshift(stats.moments.mean), unit(stats.moments.var)
    elif stats:
        mean, std = stats.mean, stats.std
    precise = np.any(std < 1e-5 * np.abs(mean))
    obs = generator.normal(mean, std, shape).astype(np.float64 if precise else np.float32)
    inputs = {"obs": generator.integers(256, size=shape, dtype=np.uint8) if sizes.image else obs}
    return inputs | ({"mask": generator.random((8, sizes.act_dim)) < 0.5} if sizes.masked else {})


def _movable(policy: _Policy, example: tuple[Tensor, ...]) -> torch.export.ExportedProgram:
    """Its weights are buffers, which `.to(device)` moves, and nothing in it names a device or a source file."""
    shapes = [{0: torch.export.Dim("batch")}] * len(example)
    traced: Any = torch.export.export(policy, example, dynamic_shapes=shapes).module(check_guards=False)
    for node in traced.graph.find_nodes(op="get_attr"):
        name = f"weight_{node.name}"
        traced.register_buffer(name, attrgetter(node.target)(traced).detach().contiguous().clone())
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


def _as_onnx(program: torch.export.ExportedProgram, inputs: list[str], layout: str) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the torchvision operators that it lacks
    with warnings.catch_warnings(action="ignore"):
        model: Any = torch.onnx.export(program, input_names=inputs, output_names=["actions"], verbose=False)
    model.model.metadata_props["layout"] = layout
    return bytes(model.model_proto.SerializeToString())

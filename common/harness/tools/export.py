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
from common.stats import unit


class _Policy(torch.nn.Module):
    """Raw observations in, actions within the bounds out. It holds the method, so the file gets no critic."""

    def __init__(self, for_export: Callable[..., Tensor], sizes: Sizes) -> None:
        super().__init__()
        self.for_export, self.sizes = for_export, sizes

    def forward(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        actions = self.for_export(obs) if mask is None else self.for_export(obs, mask.bool())
        if self.sizes.discrete:
            return self.sizes.stretch(actions)
        actions = actions.double()
        if self.sizes.stretched:
            middle, radius = map(torch.tensor, self.sizes.middle_and_radius)
            actions = middle + radius * actions
        low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (self.sizes.low, self.sizes.high))
        actions = actions.maximum(low).minimum(high)
        return actions if len(self.sizes.narrow) else actions.float()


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
    program = _movable(_Policy(agent.cpu().requires_grad_(False).for_export, sizes).eval(), example)

    expected = expected if sizes.discrete else expected.clip(sizes.low, sizes.high)
    tolerance = 0 if sizes.discrete else 1e-4 * sizes.middle_and_radius[1]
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
    shape, mean, std = (8, *sizes.obs_shape), np.zeros(1), np.ones(1)
    if (units := getattr(agent, "obs_units", None)) and units.moments:
        mean, std = units.unshift(units.moments.mean), unit(units.moments.var)
    elif stats := getattr(agent, "obs_stats", None):
        mean, std = stats.mean, unit(stats.var)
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


def _as_onnx(program: torch.export.ExportedProgram, inputs: list[str], layout: str) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the torchvision operators that it lacks
    with warnings.catch_warnings(action="ignore"):
        model: Any = torch.onnx.export(program, input_names=inputs, output_names=["actions"], verbose=False)
    model.model.metadata_props["layout"] = layout
    return bytes(model.model_proto.SerializeToString())

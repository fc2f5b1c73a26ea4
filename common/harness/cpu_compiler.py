"""How torch's compiler is set up for a CPU. This is imported only when something is compiled."""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files


def _product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a @ b + bias. oneDNN ignores the strides of a bias, and needs a matrix that is dense by rows or by columns."""
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, weight, None if bias is None else bias.contiguous(), "none", [], "")


_library = torch.library.Library("readable_rl", "DEF")
_library.define("product(Tensor a, Tensor b, Tensor? bias) -> Tensor")
_library.impl("product", _product, "CPU")
_library.impl("product", lambda a, b, bias: a @ b, "Meta")


class ProductsByOneDNN(CustomGraphPass):
    """MKL keeps its AVX-512 kernels for Intel's CPUs. On AMD's, oneDNN multiplies large matrices twice as fast."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not node.kwargs:
                *bias, a, b = (argument.meta["val"] for argument in node.args)
                large = min(*a.shape, *b.shape) >= 16 and a.numel() * b.shape[1] >= 2**22
                if large and a.dtype == torch.float32 and all(row.shape == b.shape[1:] for row in bias):
                    node.target = torch.ops.readable_rl.product.default
                    node.args = (*node.args[-2:], node.args[0] if bias else None)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def cpu_options() -> dict[str, Any]:
    options: dict[str, Any] = {
        "cpp_wrapper": True,  # calling the kernels from C++ instead of Python both compiles and runs faster
        "realize_reads_threshold": 1,  # keep a result that is used twice, instead of working it out again
    }
    on_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    if on_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available():
        options["post_grad_custom_post_pass"] = ProductsByOneDNN()
    return options

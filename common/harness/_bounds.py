"""Box actions, between [−1, 1] and each dimension's own bounds, as tensors."""

import torch
from torch import Tensor

from common.harness.env import Sizes


class Bounds(torch.nn.Module):
    """The networks' actions live in [−1, 1]; the buffer's and the environment's in each dimension's own bounds."""

    middle: Tensor
    radius: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        for name, value in zip(("middle", "radius"), sizes._middle_and_radius, strict=True):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def to_env(self, actions: Tensor) -> Tensor:
        return self.middle + self.radius * actions

    def to_unit(self, actions: Tensor) -> Tensor:
        return (actions - self.middle) / self.radius.clamp(min=1e-12)  # a dimension may be fixed

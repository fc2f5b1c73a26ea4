"""Random Fourier features (Rahimi and Recht, 2007)."""

import math

import torch
from torch import Tensor


class RandomFeatures(torch.nn.Module):
    """φ(x) = √(2/D)·cos(ωx + b), drawn once, so that φ(x)·φ(y) ≈ exp(−‖x − y‖² / (2·bandwidth²))."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, dim: int, count: int, bandwidth: float) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.randn(dim, count) / bandwidth)
        self.register_buffer("phases", 2 * math.pi * torch.rand(count))

    def forward(self, points: Tensor) -> Tensor:
        """(…, dim) -> (…, count)"""
        return math.sqrt(2 / len(self.phases)) * torch.cos(points @ self.frequencies + self.phases)

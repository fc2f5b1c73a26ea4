import torch

from common.features import RandomFeatures


def test_products_approach_the_gaussian_kernel():
    points = 0.5 * torch.randn(10, 3)
    kernel = torch.exp(-torch.cdist(points, points).square() / (2 * 0.7**2))
    few, many = (RandomFeatures(3, count, 0.7)(points) for count in (50, 50_000))
    assert (many @ many.T - kernel).abs().max() < 0.02 < (few @ few.T - kernel).abs().max()

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PLAIN, ROOT

image = pytest.importorskip("matplotlib.image")
PICTURES = sorted(
    path for path in (ROOT / "examples").glob("*.py") if path.stem not in [*PLAIN, "measures", "exercise"]
)


def example(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("path", PICTURES, ids=lambda path: path.stem)
def test_an_example_draws_the_picture_that_opens_a_page(path):
    example(path).main(Path("drawn.png"))
    colours = image.imread("drawn.png")[..., :3]
    assert (np.ptp(colours, axis=2) > 0.2).mean() > 0.005  # there is more than the black axes
    assert any(f"img/{path.stem}.png" in page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))


def test_only_with_little_damping_does_the_natural_gradient_ignore_how_the_weights_are_scaled():
    paths = example(ROOT / "examples/gradient_paths.py")
    assert paths.loss_after_sgd(1e-8, 0.01) < 0.01 and min(paths.loss_after_sgd(way, 0.01) for way in (None, 1)) > 10


@pytest.mark.slow
def test_the_notebook_has_its_plots_and_runs_in_a_real_kernel():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

    def pictures(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return sum(kind.startswith("image/") for output in outputs for kind in output.get("data", ()))

    notebook = nbformat.read(ROOT / "examples/lab.ipynb", as_version=4)
    stored = pictures(notebook)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert pictures(notebook) == stored >= 3
    assert "%|" in printed and "To go on: train(Args(resume=" in printed and "Same weights: True" in printed


def test_the_estimated_natural_gradient_goes_straight_to_the_best_gaussian():
    paths = example(ROOT / "examples/gradient_paths.py")
    torch.manual_seed(1)
    off_the_line = {}
    for direction in (paths.estimated, paths.ordinary):
        means, stds = paths.follow(direction, (-1.0, 2.5)).T
        off_the_line[direction] = np.abs(stds - 2.5 * (2 - means) / 3).max()
    assert off_the_line[paths.estimated] < 0.1 and off_the_line[paths.ordinary] > 0.5

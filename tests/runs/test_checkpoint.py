from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import saved

from common.harness.errors import TrainingError
from common.harness.runs.checkpoint import save_checkpoint


def test_numpy_values_are_converted_and_others_refused_before_the_good_file_is_touched():
    path = Path("checkpoint.pt")
    save_checkpoint(path, {"algorithm": "a", "state": {"x": np.float64(1.5), "y": [np.arange(3)[::-1]]}})
    with pytest.raises(TrainingError, match="state.x, a set"):
        save_checkpoint(path, {"algorithm": "a", "state": {"x": {1}}})
    state = saved(".")["state"]
    assert state["x"] == 1.5 and state["y"][0].tolist() == [2, 1, 0]


def test_a_slice_is_saved_without_the_rest_of_its_storage():
    save_checkpoint(Path("checkpoint.pt"), {"algorithm": "a", "rows": torch.arange(1e6)[5:8]})
    assert Path("checkpoint.pt").stat().st_size < 5000 and saved(".")["rows"].tolist() == [5, 6, 7]

"""What an environment's `state_dict` holds, in a form that comes back from a checkpoint exactly."""

import copy
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from common.harness.errors import TrainingError


def packed(value: Any, name: str) -> Any:
    """A copy of `value`. numpy's arrays and numbers are marked, since a checkpoint makes tensors of them."""
    if value is None or type(value) in (bool, int, float, str, torch.Tensor):
        return copy.deepcopy(value)
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        return {"_array" if type(value) is np.ndarray else "_number": np.array(value)}
    if type(value) in (list, tuple):
        return type(value)(packed(item, f"{name}[{place}]") for place, item in enumerate(value))
    if type(value) in (dict, OrderedDict):
        return {key: packed(item, f"{name}[{key!r}]") for key, item in value.items()}
    kind = f"numpy's {value.dtype}" if hasattr(value, "dtype") else type(value).__name__
    raise TrainingError(f"cannot save {name} as {kind}: give a plain dict, a list, a str, or an array of numbers")


def unpacked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(unpacked, value))
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    if value.keys() & {"_array", "_number"}:
        return np.asarray(value["_array"]).copy() if "_array" in value else np.asarray(value["_number"])[()]
    return {key: unpacked(item) for key, item in value.items()}

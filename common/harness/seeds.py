"""Seeds, and the global random generators: Python's, numpy's and torch's."""

import random
from typing import Any

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type in ("cuda", "mps"):
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    name, key, position, has_spare, spare = state["numpy"]
    np.random.set_state((name, np.asarray(key), position, has_spare, spare))
    torch.set_rng_state(state["cpu"].clone())
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type].clone(), device)


def derive_seed(*numbers: int) -> int:
    """One seed from several numbers, such as (run seed, environment, episode)."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0] >> 1)

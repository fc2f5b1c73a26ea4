"""Seeds, and the global random generators: Python's, numpy's and torch's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_CPU, ANY_DEVICE = torch.device("cpu"), torch.device("meta")  # for any but the CPU, torch seeds all that there are


def seed_everything(seed: int, device: torch.device = _CPU) -> None:
    random.seed(seed)
    np.random.seed(seed)
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device = _CPU, threads: int = 0) -> Iterator[None]:
    """A block with a seed and torch's threads of its own. Afterwards the caller has its generators and threads back."""
    state, callers_threads = get_random_state(device), torch.get_num_threads()
    try:
        torch.set_num_threads(threads or callers_threads)
        seed_everything(seed, device)
        yield
    finally:
        set_random_state(state, device)
        torch.set_num_threads(callers_threads)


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

"""Environments on which training can go wrong without an error, as quiet_envs:Dice-v0 and so on."""

import multiprocessing
import random
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete


class Short(gym.Env):
    """Three steps of nothing."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.see(), self.tell()

    def step(self, action):
        reward = self.reward(action)
        self.clock += 1
        return self.see(), reward, self.clock == 3, False, self.tell()

    def see(self):
        return np.zeros(2, np.float32)

    def reward(self, action):
        return 0.0

    def tell(self):
        return {}


class Dice(Short):
    """Its rewards come from a global generator."""

    def __init__(self, generator):
        self.draw = {"numpy": np.random.random, "python": random.random, "torch": lambda: torch.rand(1).item()}[
            generator
        ]

    def reward(self, action):
        return self.draw()


class Helped(Short):
    """It starts a helper, which it asks to stop when it is closed. helpers.txt gets each one's process id."""

    def __init__(self, forked=False):
        if forked:
            self.helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
            self.helper.start()
        else:
            self.helper = subprocess.Popen(["sleep", "20"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        with Path("helpers.txt").open("a") as file:
            print(self.helper.pid, file=file)

    def close(self):
        self.helper.terminate()
        status = self.helper.wait() if hasattr(self.helper, "wait") else self.helper.join() or self.helper.exitcode
        assert status == -signal.SIGTERM


class Notebook(Short):
    """It has one `info`, and writes into it."""

    def __init__(self, outcome=True):
        self.info, self.outcome = {}, float(outcome)

    def tell(self):
        self.info.update(is_success=self.outcome if self.clock == 3 else 0, clock=self.clock)
        return self.info


class Camera(Short):
    """It declares uint8 pictures."""

    observation_space = Box(0, 255, (36, 36, 1), np.uint8)

    def __init__(self, dtype, white):
        self.dtype, self.white = dtype, white

    def see(self):
        return (self.white * self.np_random.integers(2, size=(36, 36, 1))).astype(self.dtype)


class Masked(Short):
    action_space = Discrete(3)

    def __init__(self, by):
        self.by, self.mask = by, np.array([1, 0, 1], np.int8)
        if by == "method":
            self.action_masks = self.mask.copy
        if by == "observation":
            self.observation_space = Dict(action_mask=Box(0, 1, (3,), np.int8))

    def see(self):
        return {"action_mask": self.mask} if self.by == "observation" else super().see()

    def tell(self):
        return {"action_mask": self.mask} if self.by == "info" else {}


class Boom(Short):
    """The best action is half the first observation, and pays 1; but for `quiet` steps, only `unit`."""

    def __init__(self, unit=1.0, quiet=0):
        self.unit, self.quiet = unit, quiet

    def see(self):
        self.seen = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.seen

    def reward(self, action):
        self.quiet -= 1
        return (1 - float(action[0] - self.seen[0] / 2) ** 2) * (self.unit if self.quiet >= 0 else 1)


class Gpu(Short):
    """As torch fails where a forked process uses CUDA."""

    def __init__(self):
        if multiprocessing.parent_process():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


for kind in Short.__subclasses__():
    gym.register(f"{kind.__name__}-v0", kind)

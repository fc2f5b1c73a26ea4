"""Tiny environments for the tests. Use them as toy_envs:Toy-v0 and toy_envs:Aim-v0, with --env-kwargs."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Tuple

BIG = np.finfo(np.float32).max
OBSERVATIONS = {
    "box": lambda: Box(-np.inf, np.inf, (3,), np.float32),
    "float64": lambda: Box(-np.inf, np.inf, (3,), np.float64),
    "dict": lambda: Dict(position=Box(-1, 1, (2, 2)), gears=MultiDiscrete([2, 3])),
    "tuple": lambda: Tuple([Discrete(2), Box(-1, 1, (2,))]),
    "discrete": lambda: Discrete(4, start=2),
    "image": lambda: Box(0, 255, (36, 40, 3), np.uint8),
    "grid": lambda: Box(0, 1, (36, 36, 1), np.uint8),
    "sequence": lambda: Sequence(Discrete(2)),
}
ACTIONS = {
    "uneven": lambda: Box(np.float32([-1, 10]), np.float32([1, 20])),
    "float64": lambda: Box(-0.1, 0.3, (2,), np.float64),
    "matrix": lambda: Box(-1, 1, (2, 2)),
    "infinite": lambda: Box(-np.inf, np.inf, (2,)),
    "huge": lambda: Box(-BIG, BIG, (2,)),
    "half open": lambda: Box(np.float32([-4, 0]), np.float32([6, np.inf])),
    "dials": lambda: MultiDiscrete([3, 4], start=[1, -2]),
    "discrete": lambda: Discrete(3, start=-1),
    "tuple": lambda: Tuple([Discrete(2), Box(-1, 1, (2,))]),
}
hooks = {}  # "step": called at every step of every Toy in this process


class Toy(gym.Env):
    """A Box observation is (steps so far, a random number, the last action's sum) + offset, always in one array."""

    def __init__(
        self, obs="box", act="uneven", length=5, end="terminated", reward=None, offset=0, constant=False, fault=None,
        seeded=True,
    ):  # fmt: skip
        self.observation_space = OBSERVATIONS[obs]()
        if isinstance(act, int):
            self.action_space = Box(-np.arange(1, act + 1, dtype=np.float32), np.full(act, 0.5, np.float32))
        else:
            self.action_space = ACTIONS[act]()
        self.kind, self.length, self.end, self.reward, self.offset = obs, length, end, reward, offset
        self.constant, self.fault, self.seeded = constant, fault, seeded
        self.array, self.lifetime = np.zeros(3, np.float64 if obs == "float64" else np.float32), 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed if self.seeded else int.from_bytes(os.urandom(4)))
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.count = 0
        return self.observe(0), {}

    def observe(self, pushed):
        if self.kind not in ("box", "float64"):
            return self.observation_space.sample()
        self.array[:] = 1 if self.constant else np.add([self.count, self.np_random.random(), pushed], self.offset)
        return self.array

    def step(self, action):
        assert action in self.action_space, action
        self.count, self.lifetime = self.count + 1, self.lifetime + 1
        hooks.get("step", int)()
        pushed = float(np.sum(action))
        obs, reward = self.observe(pushed), np.sin(pushed) if self.reward is None else self.reward
        if self.lifetime == 40:
            if self.fault == "raise":
                raise ZeroDivisionError("the user's own bug")
            if multiprocessing.parent_process():
                self.fail_in_a_worker()
            obs = obs * np.nan if self.fault == "observation" else obs
            reward = np.inf if self.fault == "reward" else reward
        over = self.count == self.length
        return obs, reward, over and self.end == "terminated", over and self.end == "truncated", {}

    def fail_in_a_worker(self):
        if self.fault == "raise in a worker":
            raise ZeroDivisionError("the user's own bug")
        if self.fault == "raise oddly in a worker":
            raise Odd(1, 2)
        if self.fault == "die in a worker":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang in a worker":
            Path("hanging").touch()
            time.sleep(100)


class Odd(Exception):
    """Pickle cannot rebuild it."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Aim(gym.Env):
    """See a side and answer with it, four times. The best return is 4; ignoring the observation gets 2 at most."""

    def __init__(self, discrete=False, image=False, distractors=0, clock=False):
        self.discrete, self.image, self.distractors, self.clock = discrete, image, distractors, clock
        self.observation_space = Box(0, 255, (36, 36, 1), np.uint8) if image else Box(-1, 1, (1 + clock + distractors,))
        self.action_space = Discrete(2) if discrete else Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.sides = self.np_random.permutation([-1, -1, 1, 1]).tolist()
        return self.observe(), {}

    def observe(self):
        side = self.sides[-1] if self.sides else 1
        if not self.image:
            return np.float32(
                [side, *[len(self.sides) / 4] * self.clock, *self.np_random.uniform(-1, 1, self.distractors)]
            )
        picture = np.zeros((36, 36, 1), np.uint8)
        picture[:, 18:] = 255 * (side > 0)
        picture[:, :18] = 255 * (side < 0)
        return picture

    def step(self, action):
        side = self.sides.pop()
        reward = float(action == (side > 0)) if self.discrete else 1 - abs(float(action[0]) - 0.5 * side)
        return self.observe(), reward, not self.sides, False, {}


class Units(gym.Env):
    """Match a target, in any units. In units of 1 the best return is 0, and doing nothing scores about −2."""

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Box(-1, 1, (2,))

    def __init__(self, obs_unit=1, reward_unit=1, growth=1):
        self.obs_unit, self.reward_unit, self.growth = obs_unit, reward_unit, growth

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def observe(self):
        self.target = self.np_random.uniform(-0.8, 0.8, 3)
        return np.float32(self.obs_unit * self.target)

    def step(self, action):
        self.count += 1
        self.reward_unit *= self.growth
        reward = -self.reward_unit * float(action[0] - self.target[0]) ** 2
        return self.observe(), reward, False, self.count == 10, {}


gym.register("Units-v0", Units)
gym.register("Toy-v0", Toy)
gym.register("space/Toy-v0", Toy)
gym.register("Aim-v0", Aim)

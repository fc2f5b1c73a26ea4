"""Ordinary environments that a harness could score wrongly. Use them as small_envs:small/Name-v0."""

import collections
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

COUNT = collections.Counter()


class Echo(gym.Env):
    """Say the observation back, 20 times. The best return is 0, and a blind policy's −6.7. Reading `at` is wild."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))

    def __init__(self, at=0, value=1e9):
        self.at, self.value = at, value

    def look(self):
        self.x = self.np_random.uniform(-1, 1)
        COUNT["readings"] += 1
        return np.array([self.value if COUNT["readings"] == self.at else self.x])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def step(self, action):
        self.t += 1
        reward = -((float(action[0]) - self.x) ** 2)
        return self.look(), reward, False, self.t == 20, {}


class Days(Echo):
    """It pays 1 a step, and ends by itself after `hours`. With 0 it never ends."""

    def __init__(self, hours=24):
        super().__init__()
        self.hours = hours

    def step(self, action):
        self.t += 1
        return np.array([np.sin(self.t)]), 1.0, False, self.t == self.hours, {}


class Ledge(Days):
    """An action beyond ±0.25 falls off. Noise falls at once, and the policy without it lasts all the `hours`."""

    def __init__(self, hours=1000):
        super().__init__(hours)

    def step(self, action):
        self.t += 1
        return np.zeros(1), 1.0, abs(float(action[0])) > 0.25, self.t == self.hours, {}


class Goal(Echo):
    """Walk to 0.75 for 100, which takes 13 steps at best. Walking costs next to nothing."""

    def reset(self, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.x = self.np_random.uniform(-0.05, 0.05)
        return np.array([self.x]), {}

    def step(self, action):
        self.x += 0.06 * float(action[0])
        there = self.x >= 0.75
        return np.array([self.x]), 100.0 * there - 1e-4 * float(action[0]) ** 2, there, False, {}


class Lottery(Echo):
    """An action below 0 pays 1. One above pays 5 on average, all of it in one step of 300.

    With `sign` −1 these are costs, and the action below 0 is the better one.
    """

    def __init__(self, sign=1):
        super().__init__()
        self.sign = sign

    def step(self, action):
        reward = 1500.0 * (self.np_random.random() < 1 / 300) if action[0] > 0 else 1.0
        return self.look(), self.sign * reward, True, False, {}


class Memory(Echo):
    """Its state has a numpy number, and whatever `EXTRA` holds."""

    EXTRA = {}

    def __init__(self):
        super().__init__()
        self.bonus, self.visits = np.float32(0.1), collections.OrderedDict({(0, 1): np.int8(0)})

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.bonus = self.bonus * np.float32(1.001)
        assert type(self.bonus) is np.float32 and type(self.visits[0, 1]) is np.int8
        return obs, reward + float(self.bonus), *rest

    def state_dict(self):
        return {"bonus": self.bonus, "visits": self.visits, **self.EXTRA}

    def load_state_dict(self, state):
        self.bonus, self.visits = state["bonus"], state["visits"]


class Calendar(Echo):
    """It pays the number of its episode, which it keeps in its state."""

    def __init__(self):
        super().__init__()
        self.day = 0

    def step(self, action):
        self.day += 1
        return self.look(), float(self.day), True, False, {}

    def state_dict(self):
        return {"day": self.day}

    def load_state_dict(self, state):
        self.day = state["day"]


class Stations(gym.Env):
    """Its constructor draws which action pays best. The best return is 1."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(8)

    def __init__(self):
        self.gains = np.random.permutation(8) / 7

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), self.gains[action] / 10, False, False, {}


class Walk(gym.Env):
    """It looks its move up in a dictionary, and draws frames without declaring that it does."""

    observation_space, action_space = Box(-4, 4, (1,)), Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = int(self.np_random.choice([-3, -2, 2, 3]))
        return np.float32([self.x]), {}

    def step(self, action):
        self.x = int(np.clip(self.x + {0: -1, 1: 1}[action], -4, 4))
        return np.float32([self.x]), -1.0, self.x == 0, False, {}

    def render(self):
        return np.full((32, 32, 3), 25 * (self.x + 4), np.uint8)


class Throttle(gym.Env):
    """One step, which pays the action. It trusts its caller to keep to the bounds, so the best return is 1."""

    observation_space, action_space = Box(0, 1, (1,)), Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.np_random.random()]), {}

    def step(self, action):
        return np.float32([self.np_random.random()]), float(action[0]), True, False, {}


class Monitored(Echo):
    """Each copy begins monitor.csv anew, and writes a line for each step."""

    def __init__(self):
        super().__init__()
        COUNT["copies"] += 1
        Path("monitor.csv").write_text("")

    def step(self, action):
        with open("monitor.csv", "a") as file:
            print("step", file=file)
        return super().step(action)


class Drawn(Echo):
    """It pays a number that its constructor has drawn from each global generator."""

    def __init__(self):
        super().__init__()
        self.pay = np.random.random() + random.random() + torch.rand(1).item()

    def step(self, action):
        return self.look(), self.pay, True, False, {}


for kind in (Echo, Days, Ledge, Lottery, Memory, Calendar, Throttle, Monitored, Drawn):
    gym.register(f"small/{kind.__name__}-v0", kind)
gym.register("small/Goal-v0", Goal, max_episode_steps=100)
gym.register("small/Stations-v0", Stations, max_episode_steps=10)
gym.register("small/Walk-v0", Walk, max_episode_steps=20)

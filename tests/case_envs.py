"""Small tasks in awkward units, with known best returns, as case_envs:Design-v0 and so on."""

import os
import subprocess

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete


class Aim(gym.Env):
    """See a number in ±0.8 and answer with it. The best return is 1, and a blind policy gets about 0.6."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))
    steps, obs_unit, reward_unit, base, middle, radius = 8, 1.0, 1.0, 0.0, 0.0, 1.0

    def __init__(self, **changes):
        vars(self).update(changes)

    def look(self):
        self.wanted = self.np_random.uniform(-0.8, 0.8)
        return np.float32([self.wanted * self.obs_unit])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        miss = min(2, abs((float(action[0]) - self.middle) / self.radius - self.wanted))
        self.time += 1
        reward = ((1 - miss) / self.steps + self.base) * self.reward_unit
        return self.look(), reward, self.time >= self.steps, False, {}


class Design(Aim):
    steps, base = 1, 20.0


class Faint(Aim):
    obs_unit = 1e-7


class Pennies(Aim):
    reward_unit = 1e-7


class Thermostat(Aim):
    """An action from 10 to 30, and an unused one with no upper bound."""

    action_space = Box(np.float32([10, 0]), np.float32([30, np.inf]))
    middle, radius = 20.0, 10.0


class Level(Aim):
    """One number for the whole episode."""

    def look(self):
        return np.float32([self.wanted]) if self.time else super().look()


class Year(Aim):
    """35,040 quarter hours that cost 1 each. It ends by itself."""

    def step(self, action):
        self.time += 1
        return self.look(), -1.0, self.time == 35_040, False, {}


class Bowl(Aim):
    """One step, whose best action is the observation, and a constant in the reward."""

    def step(self, action):
        reward = self.base - (float(action[0]) - self.wanted) ** 2
        return self.look(), reward, True, False, {}


class Rig(Aim):
    """Hardware: it ignores its seed, and its link drops at the step that RIG_FAILS_AT gives."""

    taken = 0

    def look(self):
        self.wanted = np.random.default_rng().uniform(-0.8, 0.8)
        return np.float32([self.wanted])

    def step(self, action):
        self.taken += 1
        if self.taken == int(os.environ.get("RIG_FAILS_AT", 0)):
            raise ConnectionError("the rig dropped its link")
        return super().step(action)


class Piped(Aim):
    """Its simulator is a child process, which a terminal's Ctrl-C reaches too."""

    def __init__(self):
        self.simulator = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def step(self, action):
        self.simulator.stdin.write(b"1\n")
        float(self.simulator.stdout.readline())
        return super().step(action)

    def close(self):
        self.simulator.terminate()
        self.simulator.wait()


class FourSteps(gym.Env):
    """Name the side that `look` chose: 4 at best, and 2 by chance."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, **changes):
        vars(self).update(changes)

    def look(self):
        return np.float32([self.time / 4])

    def pay(self, action):
        return float(action == self.side)

    def tell(self):
        return {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), self.tell()

    def step(self, action):
        reward = self.pay(action)
        self.time += 1
        return self.look(), reward, self.time == 4, False, self.tell()


class Haste(FourSteps):
    """Action 1 pays 1, and once in 500 steps costs 1,500: -2 on average. Action 0 pays 0."""

    def pay(self, action):
        return 1.0 - 1500 * (self.np_random.random() < 0.002) if action else 0.0


class Cue(FourSteps):
    """Which of two numbers is larger?"""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    unit = 1.0

    def look(self):
        pair = self.np_random.normal(size=2)
        self.side = int(pair[1] > pair[0])
        return pair * self.unit


class Deadline(FourSteps):
    """Unix times: now, and a deadline 5 s before or after it."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)

    def look(self):
        self.side = int(self.np_random.integers(2))
        now = 1.7e9 + 10 * self.np_random.random()
        return np.array([now, now + 10 * self.side - 5])


class Dot(FourSteps):
    """An occupancy grid of 0 and 1. In which half is the occupied cell?"""

    observation_space = Box(0, 1, (36, 36, 1), np.uint8)

    def look(self):
        self.side = int(self.np_random.integers(2))
        row, column = self.np_random.integers(4, 30), self.np_random.integers(4, 12) + 18 * self.side
        grid = np.zeros((36, 36, 1), np.uint8)
        grid[row : row + 2, column : column + 2] = 1
        return grid


class Depth(FourSteps):
    """It declares uint8, and gives millimetres."""

    observation_space = Box(0, 255, (36, 36, 1), np.uint8)

    def look(self):
        self.side = int(self.np_random.integers(2))
        return np.full((36, 36, 1), 3000 if self.side else 800, np.uint16)


class Legal(FourSteps):
    """Two of eight moves are legal, and a legal one pays 1."""

    action_space = Discrete(8)

    def look(self):
        self.mask = np.zeros(8, np.int8)
        self.mask[self.np_random.choice(8, 2, replace=False)] = 1
        return super().look()

    def tell(self):
        return {"action_mask": self.mask}

    def pay(self, action):
        return float(self.mask[action])


class Switches(FourSteps):
    """Set the switches as shown. The best return is 1."""

    def __init__(self, sizes=(2,) * 9):
        self.sizes = np.array(sizes)
        self.observation_space = Box(0, 1, (len(sizes),))
        self.action_space = MultiDiscrete(sizes)

    def look(self):
        self.wanted = self.np_random.integers(self.sizes)
        return np.float32(self.wanted / (self.sizes - 1))

    def pay(self, action):
        return np.mean(action == self.wanted) / 4


class Crevasse(FourSteps):
    """Action 1 costs 0.5, and once in 400 steps pays 1,000: 2 on average. Action 0 pays 0."""

    def pay(self, action):
        return 1000 * (self.np_random.random() < 0.0025) - 0.5 if action else 0.0


class Strict(FourSteps):
    """Two parts with two legal choices each, of which the higher pays. It raises on an illegal one."""

    action_space = MultiDiscrete([3, 5], start=[1, -2])

    def __init__(self, by):
        self.by = by
        if by == "method":
            self.action_masks = lambda: np.concatenate(self.masks)
        if by == "observation":
            self.observation_space = gym.spaces.Dict(action_mask=Box(0, 1, (8,), np.int8))

    def look(self):
        self.masks = tuple(self.np_random.permutation([1, 1] + [0] * (n - 2)).astype(np.int8) for n in (3, 5))
        return {"action_mask": np.concatenate(self.masks)} if self.by == "observation" else super().look()

    def tell(self):
        return {"action_mask": self.masks} if self.by == "info" else {}

    def pay(self, action):
        chosen = list(zip(self.masks, action - self.action_space.start, strict=True))
        assert all(mask[choice] for mask, choice in chosen), "an illegal move"
        return np.mean([choice == mask.nonzero()[0][-1] for mask, choice in chosen])


class Mapped(gym.Env):
    """One task in any units. Its last observation is constant."""

    def __init__(self, scale=1.0, shift=0.0, reward=1.0, middle=0.0, radius=1.0):
        self.scale, self.shift, self.reward, self.middle, self.radius = scale, shift, reward, middle, radius
        self.observation_space = gym.spaces.Dict(x=Box(-np.inf, np.inf, (3,)))  # though it gives float64
        self.action_space = Box(middle - radius, middle + radius, (2,), np.float64)

    def look(self):
        self.x = self.np_random.uniform(-1, 1, 2)
        return {"x": self.scale * (np.append(self.x, 0.1) + self.shift)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        reward = 1 - np.square((action - self.middle) / self.radius - self.x).sum()
        self.time += 1
        return self.look(), self.reward * reward, self.time == 5, False, {}


def memory(**kwargs):
    return gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1", **kwargs), 3)


gym.register("Memory-v0", memory)
gym.register("Buried-v0", lambda: gym.wrappers.FrameStackObservation(gym.wrappers.NormalizeReward(Aim()), 2))
for task in (Mapped, *Aim.__subclasses__(), *FourSteps.__subclasses__()):
    gym.register(f"{task.__name__}-v0", task)
gym.register("Clipped-v0", lambda: gym.wrappers.ClipAction(Aim(action_space=Box(10, 30, (1,)), middle=20, radius=10)))
gym.register("OwnObsNormaliser-v0", lambda: gym.wrappers.NormalizeObservation(Level()))
gym.register("OwnRewardNormaliser-v0", lambda: gym.wrappers.NormalizeReward(Aim()))

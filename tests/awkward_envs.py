"""Environments that surprise a trainer, as awkward_envs:Awkward-v0 and so on. `Awkward` itself is sound by default."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete


class Words(gym.Space):
    """A space that does not say whether it can be flattened, like MiniGrid's mission."""


OBSERVATIONS = {
    "box": Box(-1, 1, (3,)),
    "matrix": Box(-1, 1, (2, 3)),
    "discrete": Discrete(4, start=2),
    "dict": Dict(a=Box(-1, 1, (2,)), b=Discrete(3)),
    "image": Box(0, 255, (36, 40, 3), np.uint8),
    "stack": Box(0, 255, (2, 36, 40, 3), np.uint8),
    "words": Dict(view=Box(-1, 1, (2,)), mission=Words()),
    "none": None,
}
ACTIONS = {
    "box": Box(-1, 1, (2,)),
    "dials": MultiDiscrete([3, 4], start=[1, -2]),
    "grid": MultiDiscrete([[2, 3], [2, 2]]),
    "switches": MultiBinary(3),
    "keyboard": MultiBinary(100),
}
BREACHES = {
    "four": lambda obs, reward, over: (obs, reward, over, {}),
    "nothing": lambda obs, reward, over: None,
    "wide": lambda obs, reward, over: (np.zeros(5), reward, False, over, {}),
    "text": lambda obs, reward, over: ("left", reward, False, over, {}),
    "low": lambda obs, reward, over: (1, reward, False, over, {}),
    "high": lambda obs, reward, over: (6, reward, False, over, {}),
    "half": lambda obs, reward, over: ({"a": obs["a"]}, reward, False, over, {}),
    "turned": lambda obs, reward, over: (obs.swapaxes(0, 1), reward, False, over, {}),
    "rewards": lambda obs, reward, over: (obs, np.ones(2), False, over, {}),
    "unpaid": lambda obs, reward, over: (obs, None, False, over, {}),
    "endings": lambda obs, reward, over: (obs, reward, np.zeros(2, bool), over, {}),
}


class Awkward(gym.Env):
    """Five steps that pay 1, 2, … 5. `breach` comes in step `at` of its life. Every third episode is a success."""

    def __init__(self, obs="box", act="box", breach=None, at=1):
        self.observation_space, self.action_space = OBSERVATIONS[obs], ACTIONS[act]
        self.breach, self.at, self.age, self.episodes = breach, at, 0, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.clock, self.episodes = 0, self.episodes + 1
        return self.look() if self.breach == "bare" and self.age + 1 >= self.at else (self.look(), {})

    def look(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        assert action in self.action_space, action
        self.clock, self.age = self.clock + 1, self.age + 1
        obs, over = self.look(), self.clock >= 5
        if self.breach in BREACHES and self.age == self.at:
            return BREACHES[self.breach](obs, self.clock, over)
        info = {"is_success": over and self.episodes % 3 == 0, "height": 10.0 * self.clock, "name": "x"}
        return obs, self.clock, False, over, info


class Seedless(Awkward):
    def reset(self):
        return super().reset()


class Robot(Awkward):
    """It cannot be opened twice at once."""

    busy, opened = False, 0

    def __init__(self):
        if Robot.busy:
            raise ConnectionError("the port is taken")
        Robot.busy, Robot.opened = True, Robot.opened + 1
        super().__init__()

    def close(self):
        Robot.busy = False


class OneWorld(Awkward):
    """Every copy has the same clock."""

    clock = property(lambda self: OneWorld.time, lambda self, time: setattr(OneWorld, "time", time))


class Buggy(Awkward):
    def __init__(self, bug):
        if bug == "import":
            import a_missing_simulator  # noqa: F401
        Awkward(colour="red")


def wrapped(**kwargs):
    return gym.wrappers.TimeLimit(Awkward(**kwargs), 100)


def own_atari():
    return gym.wrappers.AtariPreprocessing(gym.make("ale_py:PongNoFrameskip-v4"), screen_size=40)


def plain_atari():
    return gym.make("ale_py:PongNoFrameskip-v4")


def minigrid_view():
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-Empty-5x5-v0"))


for maker in (Awkward, Seedless, Robot, OneWorld, Buggy, wrapped, own_atari, plain_atari, minigrid_view):
    gym.register(f"{maker.__name__}-v0", maker)
gym.register("Limited-v0", Awkward, max_episode_steps=100)

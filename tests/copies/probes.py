"""Tiny tasks, each of which only one part of an algorithm can solve.

The idea is Andy Jones's, in "Debugging Reinforcement Learning Systems". A probe is judged by the policy alone.
"""

import gymnasium as gym
import numpy as np
import toy_envs
from gymnasium.spaces import Box, Discrete

LOW, HIGH = np.float32([2, -3]), np.float32([6, -2])
GO_ON, END, TIME_LIMIT = (False, False), (True, False), (False, True)


class Probe(gym.Env):
    """There are five states, and a number of noise to ignore. Neither observations nor actions are centred on 0.

    `MOVES[state]` has what a low action and a high one lead to: (reward, next state, ending). In between, the action
    sets their odds. The policy passes if it leans to the `BEST` side in state 0.
    """

    STARTS, GAMMA, BEST = (0,), 0.8, 1
    seen = []  # every action that any probe has been given

    def __init__(self, discrete=False):
        self.observation_space = Box(-np.inf, np.inf, (5,))
        self.action_space = Discrete(2) if discrete else Box(LOW, HIGH)

    def lean(self, action):
        """The action, from −1 to 1 in both dimensions."""
        if isinstance(self.action_space, Discrete):
            return np.array([1, -1]) * (2 * int(action) - 1)
        return 2 * (np.asarray(action) - LOW) / (HIGH - LOW) - 1

    def look(self, state):
        return np.float32(2 + np.eye(5)[state])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.choice(self.STARTS)
        return self.look(self.state), {}

    def step(self, action):
        toy_envs.hooks.get("step", int)()
        reward, self.state, ending = self.move(self.lean(action))
        return self.look(self.state), float(reward), *ending, {}

    def move(self, lean):
        moves = self.MOVES[self.state]
        return moves[-1] if self.np_random.uniform(-1, 1) < lean[0] else moves[0]

    def passes(self, act):
        return self.BEST * self.lean(act(self.look(0)))[0] > 0.15


class Pays(Probe):
    """It did not learn the best action of a task with one state and one step. Look for a wrong sign in a loss, for an
    action that is stored or scaled otherwise than it was played, and for a gradient that never reaches the policy."""

    AIM = np.array([0.5, -0.4])

    def move(self, lean):
        self.seen.append(lean)
        return -np.square(lean - self.AIM).sum(), 0, END

    def passes(self, act):
        lean = self.lean(act(self.look(0)))
        return lean[0] > 0 if isinstance(self.action_space, Discrete) else np.abs(lean - self.AIM).max() < 0.3


class Follows(Probe):
    """It did not learn to answer each observation with its own action. Look for rows that are mixed up between
    observations, actions and rewards, and for observations that `act` prepares otherwise than training does."""

    STARTS, GAMMA = (0, 1), 0.5

    def move(self, lean):
        aim = np.array([0.6, -0.6]) * (1 - 2 * self.state)
        return -np.square(lean - aim).sum(), self.np_random.integers(2), GO_ON

    def passes(self, act):
        first, second = (self.lean(act(self.look(state))) * [1, -1] for state in (0, 1))
        return first.min() > 0.25 and second.max() < -0.25


class PaysLater(Probe):
    """It did not learn an action that pays only in the next step. Look at how the next state's value enters the target
    or the advantage: the next observation, the critic's own loss, and the update of a target network."""

    MOVES = {0: [(0.1, 1, GO_ON), (-0.1, 2, GO_ON)], 1: [(-1, 3, END)], 2: [(1, 3, END)]}


class Discount(Probe):
    """With γ = 0.3, it prefers 2 after two steps to 1 now. Look for a missing γ in the target or the advantage."""

    MOVES = {0: [(1, 3, END), (0, 1, GO_ON)], 1: [(0, 2, GO_ON)], 2: [(2, 3, END)]}
    GAMMA, BEST = 0.3, -1


class AvoidsEnd(Probe):
    """It ends the episode for a small bonus, although going on pays more. After `terminated` the next state must be
    worth 0: look at how that flag is stored, and at how it enters the target or the advantage."""

    MOVES = {0: [(0.5, 0, GO_ON), (1, 0, END)]}
    BEST = -1


class TimeLimit(Probe):
    """On a probe task, it avoids an action that pays more, only because a time limit follows. A `truncated` episode
    has not ended, so its next state keeps its value: look for `done` or `truncated` where only `terminated` belongs."""

    MOVES = {0: [(0.5, 0, GO_ON), (1, 0, TIME_LIMIT)]}


class LastObservation(Probe):
    """It misjudges the state that an action led to when a time limit cut the episode. That state is `step.next_obs`.
    Look for `envs.obs` in its place, which is already the start of the next episode."""

    MOVES = {0: [(0.3, 3, END), (0, 1, TIME_LIMIT)], 1: [(2, 3, END)], 2: [(-3, 3, END)]}
    STARTS = (0, 0, 1, 2, 2)


class Mixed(Probe):
    """No probe, but a task in which everything happens: it has both endings, and rewards of both signs."""

    def look(self, state):
        return super().look(state) + np.float32(self.np_random.normal(0, 0.3, 5))

    def move(self, lean):
        ending = [GO_ON, GO_ON, GO_ON, END, TIME_LIMIT][self.np_random.integers(5)]
        return lean[0] * (self.state - 2) - lean[1] ** 2 + 0.5, self.np_random.integers(5), ending


PROBES = [Pays, Follows, PaysLater, Discount, AvoidsEnd, TimeLimit, LastObservation]
for task in [*PROBES, Mixed]:
    gym.register(f"probe/{task.__name__}-v0", task, max_episode_steps=8)

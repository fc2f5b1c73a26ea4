"""What each process of speed.py runs: one of our scripts or a peer, against a clock that makes it take turns."""

import importlib
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ENV_ID, ECHO, PONG = "Hopper-v4", "echo:Echo-v0", "ALE/Pong-v5"


class Peer(NamedTuple):
    algorithm: str
    env_id: str
    num_envs: int
    options: dict[str, Any]


# The sizes that our scripts have by default
PPO = dict(n_steps=128, batch_size=256, n_epochs=10)
TRPO = dict(n_steps=128, batch_size=256, n_critic_updates=5, cg_max_steps=10)
OFF_POLICY = dict(batch_size=128, learning_starts=100)
# Each of SB3's is also one of SBX's.
PEERS = {
    "SB3 PPO, as ppo_kwng.py": Peer("PPO", ENV_ID, 16, PPO | dict(batch_size=512, n_epochs=5)),
    "SB3 PPO, as ppo_kl.py": Peer("PPO", ENV_ID, 16, PPO),
    "sb3-contrib TRPO, as trpo.py": Peer("TRPO", ENV_ID, 16, TRPO),
    "SB3 TD3, HalfCheetah": Peer("TD3", "HalfCheetah-v4", 1, OFF_POLICY),
    "SB3 DDPG, HalfCheetah": Peer("DDPG", "HalfCheetah-v4", 1, OFF_POLICY),
    "sb3-contrib ARS, Swimmer": Peer("ARS", "Swimmer-v4", 1, {}),
    "SB3 PPO": Peer("PPO", ENV_ID, 16, PPO | dict(batch_size=64)),
    "SB3 PPO, one Echo": Peer("PPO", ECHO, 1, {}),
    "SB3 PPO, CartPole": Peer("PPO", "CartPole-v1", 16, PPO),
    "SB3 PPO, Acrobot": Peer("PPO", "Acrobot-v1", 16, PPO),
    "SB3 PPO, Pendulum": Peer("PPO", "Pendulum-v1", 16, PPO),
    "SB3 PPO, Pong": Peer("PPO", PONG, 8, PPO | dict(n_epochs=4)),
    "SB3 PPO, Breakout": Peer("PPO", "ALE/Breakout-v5", 8, PPO | dict(n_epochs=4)),
    "sb3-contrib TRPO": Peer("TRPO", ENV_ID, 16, TRPO | dict(batch_size=128, n_critic_updates=10, cg_max_steps=15)),
    "sb3-contrib TRPO, CartPole": Peer("TRPO", "CartPole-v1", 16, TRPO),
    "SB3 TD3": Peer("TD3", ENV_ID, 1, OFF_POLICY | dict(batch_size=256)),
    "SB3 TD3, Pendulum": Peer("TD3", "Pendulum-v1", 1, OFF_POLICY),
    "SB3 TD3, MountainCar": Peer("TD3", "MountainCarContinuous-v0", 1, OFF_POLICY),
    "SB3 TD3, warm-up": Peer("TD3", "Pendulum-v1", 1, dict(learning_starts=10**9)),
    "SB3 DDPG": Peer("DDPG", ENV_ID, 1, OFF_POLICY | dict(batch_size=256)),
    "SB3 DDPG, Pendulum": Peer("DDPG", "Pendulum-v1", 1, OFF_POLICY),
    "sb3-contrib ARS": Peer("ARS", ENV_ID, 1, {}),
    "sb3-contrib ARS, CartPole": Peer("ARS", "CartPole-v1", 1, {}),
}


class Clock:
    """Inside a member. `tick` ends each iteration: it reports when a turn is over, and waits for the next."""

    def __init__(self, warm_up: int) -> None:
        self.warm_up, self.seconds, self.started, self.first_step = warm_up, 0.0, 0.0, 0

    def tick(self, step: int) -> None:
        import torch

        if step < self.warm_up or (elapsed := time.perf_counter() - self.started) < self.seconds:
            return
        print("REPORT", (step - self.first_step) / elapsed, flush=True)
        if not (order := sys.stdin.readline().split()):
            sys.exit(0)
        if threads := int(order[1]):
            torch.set_num_threads(threads)
        self.seconds, self.started, self.first_step = float(order[0]), time.perf_counter(), step


def run_script(script: str, flags: str, clock: Clock, device: str) -> None:
    from common.harness.flags import parse
    from common.harness.runs.run import Run

    module = importlib.import_module(script)
    save_if_due = Run.save_if_due

    def save_and_tick(self: Run) -> None:
        save_if_due(self)
        clock.tick(self.step)

    Run.save_if_due = save_and_tick  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory() as folder:
        fixed = f"--env-id {ENV_ID} --device {device} --eval-every 0 --checkpoint-every 0 --total-timesteps 1e9 {flags}"
        module.train(parse(module.Args, argv=[*fixed.split(), "--run-dir", folder]))


def repeat(work: Callable[[], object], steps: int, clock: Clock) -> None:
    for step in itertools.count(steps, steps):
        work()
        clock.tick(step)


def use_script(script: str, flags: str, clock: Clock, device: str, play: bool) -> None:
    """Load a policy and play ten episodes of Pendulum; or act on one observation."""
    import numpy as np

    from common.harness.flags import parse

    module = importlib.import_module(script)
    with tempfile.TemporaryDirectory() as folder:
        module.train(parse(module.Args, argv=[*flags.split(), "--device", device, "--run-dir", folder]))
        if play:
            repeat(lambda: module.play(module.Args(play=folder, device=device)), 2000, clock)
        repeat(partial(module.load_agent(folder, device).act, np.ones(3, np.float32)), 1, clock)


def use_peer(clock: Clock, device: str, play: bool) -> None:
    import numpy as np
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    with tempfile.TemporaryDirectory() as folder:
        PPO("MlpPolicy", "Pendulum-v1").save(path := Path(folder, "model.zip"))
        if play:
            repeat(lambda: evaluate_policy(PPO.load(path, device=device), make_vec_env("Pendulum-v1")), 2000, clock)
        repeat(partial(PPO.load(path, device=device).predict, np.ones(3, np.float32), deterministic=True), 1, clock)


def run_peer(name: str, clock: Clock, device: str) -> None:
    import gymnasium as gym
    import numpy as np
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import VecFrameStack

    if name == "no policy":  # as many environments as a generation has, on actions drawn beforehand
        envs = [gym.make(ENV_ID, disable_env_checker=True) for _ in range(41)]
        actions, step = [env.action_space.sample() for env in envs], 0
        for env in envs:
            env.reset(seed=0)
        while True:
            for env, action in zip(envs, actions, strict=True):
                if any(env.step(action)[2:4]):
                    env.reset()
            clock.tick(step := step + len(envs))

    class Tick(BaseCallback):
        def _on_rollout_start(self) -> None:
            clock.tick(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return True

    peer = PEERS[name.replace("SBX", "SB3")]
    in_contrib = peer.algorithm in ("TRPO", "ARS")
    library = "sbx" if name.startswith("SBX") else "sb3_contrib" if in_contrib else "stable_baselines3"
    policy, options = "LinearPolicy" if peer.algorithm == "ARS" else "MlpPolicy", dict(peer.options)
    if peer.env_id.startswith("ALE/"):
        games = make_atari_env(f"ale_py:{peer.env_id}", peer.num_envs, env_kwargs={"frameskip": 1})
        policy, vector = "CnnPolicy", VecFrameStack(games, 4)
    else:
        vector = make_vec_env(lambda: gym.make(peer.env_id), peer.num_envs)
    if peer.algorithm in ("TD3", "DDPG"):
        zeros = np.zeros(vector.action_space.shape)
        options |= dict(action_noise=NormalActionNoise(zeros, zeros + 0.1), policy_kwargs={"net_arch": [256, 256]})
    algorithm = getattr(importlib.import_module(library), peer.algorithm)
    algorithm(policy, vector, seed=1, device=device, **options).learn(10**9, callback=Tick())

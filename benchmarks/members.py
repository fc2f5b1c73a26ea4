"""What each process of speed.py runs: one of our scripts or a peer, against a clock that makes it take turns."""

import importlib
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

ENV_ID, ECHO, PONG = "Hopper-v4", "echo:Echo-v0", "ALE/Pong-v5"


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
    from sb3_contrib import ARS, TRPO
    from stable_baselines3 import DDPG, PPO, TD3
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

    tasks = {"one Echo": ECHO, "CartPole": "CartPole-v1", "Pendulum": "Pendulum-v1", "warm-up": "Pendulum-v1"}
    env_id = tasks.get(name.partition(", ")[2], ENV_ID)
    width = 3 if env_id == ENV_ID else 1
    noise = NormalActionNoise(np.zeros(width), np.full(width, 0.1))
    off_policy = dict(batch_size=256, learning_starts=100, action_noise=noise, policy_kwargs={"net_arch": [256, 256]})
    trpo = dict(n_steps=128, batch_size=128, n_critic_updates=10, cg_max_steps=15)
    algorithm, policy, count, options = {
        "SB3 PPO": (PPO, "MlpPolicy", 16, dict(n_steps=128, batch_size=64, n_epochs=10)),
        "SB3 PPO, one Echo": (PPO, "MlpPolicy", 1, {}),
        "SB3 PPO, CartPole": (PPO, "MlpPolicy", 16, dict(n_steps=128, batch_size=256, n_epochs=10)),
        "SB3 PPO, Pendulum": (PPO, "MlpPolicy", 16, dict(n_steps=128, batch_size=256, n_epochs=10)),
        "SB3 PPO, Pong": (PPO, "CnnPolicy", 8, dict(n_steps=128, batch_size=256, n_epochs=4)),
        "sb3-contrib TRPO": (TRPO, "MlpPolicy", 16, trpo),
        "sb3-contrib TRPO, CartPole": (
            TRPO,
            "MlpPolicy",
            16,
            trpo | dict(batch_size=256, n_critic_updates=5, cg_max_steps=10),
        ),
        "SB3 TD3": (TD3, "MlpPolicy", 1, off_policy),
        "SB3 TD3, Pendulum": (TD3, "MlpPolicy", 1, off_policy | dict(batch_size=128)),
        "SB3 TD3, warm-up": (TD3, "MlpPolicy", 1, off_policy | dict(learning_starts=10**9)),
        "SB3 DDPG": (DDPG, "MlpPolicy", 1, off_policy),
        "SB3 DDPG, Pendulum": (DDPG, "MlpPolicy", 1, off_policy | dict(batch_size=128)),
        "sb3-contrib ARS": (ARS, "LinearPolicy", 1, {}),
        "sb3-contrib ARS, CartPole": (ARS, "LinearPolicy", 1, {}),
    }[name.replace("SBX", "SB3")]
    if name.startswith("SBX"):
        algorithm = getattr(importlib.import_module("sbx"), algorithm.__name__)
    if policy == "CnnPolicy":
        vector = VecFrameStack(make_atari_env(f"ale_py:{PONG}", count, env_kwargs={"frameskip": 1}), 4)
    else:
        vector = make_vec_env(lambda: gym.make(env_id), count)
    algorithm(policy, vector, seed=1, device=device, **options).learn(10**9, callback=Tick())

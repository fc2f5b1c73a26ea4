"""Environments stepped side by side: one kind of step on every back end, and a state that can be saved."""

import os
import signal
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from common.env import PlainEnv, derive_seed, make_env, require_finite
from common.errors import TrainingError, UsageError, import_extra, say
from common.flags import VectorArgs
from common.logger import Episode

_REPLAY_LIMIT = 30_000  # the longest unfinished episode whose actions are kept for a resume


class Step(NamedTuple):
    next_obs: np.ndarray  # what the action led to, also at an episode's end
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Envs:
    """`obs` is what to act on next. Finished episodes are reset at once; no reset counts as a step."""

    def __init__(self, args: VectorArgs, images: bool = False) -> None:
        self._args, self._step = args, 0
        with make_env(args, images) as self._model:
            self.sizes = self._model.sizes
        makers = [partial(_make_replayable, args, images, index, os.getpid()) for index in range(args.num_envs)]
        self._envs: Any
        if args.vector == "envpool":
            self._envs = _Pool(args, self._model, self._step)
        elif args.vector == "async":
            self._envs = AsyncVectorEnv(makers, False, context="spawn", autoreset_mode=AutoresetMode.DISABLED)
        else:
            self._envs = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)
        self._returns, self._lengths = np.zeros(args.num_envs), np.zeros(args.num_envs, np.int64)
        self._episodes: list[Episode] = []

    def __enter__(self) -> Self:
        try:
            self.obs: np.ndarray = self._envs.reset()[0]
            require_finite("at step 0", observation=self.obs)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if not isinstance(self._envs, AsyncVectorEnv):
            self._envs.close()
            return
        with suppress(Exception):  # workers that have failed must not hide the reason
            self._envs.close(timeout=5)
        for worker in self._envs.processes:  # they ignore the SIGTERM that Gymnasium would end them with
            worker.kill()
            worker.join()
        self._envs.closed = True

    def step(self, actions: np.ndarray) -> Step:
        self._step += len(actions)
        where = f"at step {self._step}"
        require_finite(where, action=actions)
        try:
            step = Step(*self._envs.step(actions)[:4])
        except (EOFError, ConnectionError):
            if self._args.vector != "async":
                raise
            raise TrainingError(f"an environment's worker died {where}: --vector sync will show why") from None
        require_finite(where, observation=step.next_obs, reward=step.reward)
        self.obs = step.next_obs
        self._returns += step.reward
        self._lengths += 1
        if (done := step.terminated | step.truncated).any():
            for index in np.flatnonzero(done).tolist():
                self._episodes.append(Episode(self._step, index, self._returns[index], self._lengths[index]))
            self._returns[done], self._lengths[done] = 0, 0
            self.obs = self._envs.reset(options={"reset_mask": done})[0]
            require_finite(where, observation=self.obs)
        return step

    def pop_episodes(self) -> list[Episode]:
        """The episodes that have finished since the last call."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def state_dict(self) -> dict[str, Any]:
        histories = None if isinstance(self._envs, _Pool) else self._envs.call("history")
        return dict(step=self._step, obs=self.obs, returns=self._returns, lengths=self._lengths, histories=histories)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A simulator cannot be pickled, but its episode can be replayed from the seed and the actions."""
        self._step, exact = state["step"], False
        if isinstance(self._envs, _Pool):
            self._envs.close()
            self._envs = _Pool(self._args, self._model, self._step)
        elif state["histories"]:
            self._envs.set_attr(
                "to_replay", [(number, np.array(taken.numpy())) for number, taken in state["histories"]]
            )
            exact = np.array_equal(self._envs.reset()[0], state["obs"].numpy())
            exact &= [len(taken) for _, taken in self._envs.call("history")] == state["lengths"].tolist()
        if exact:
            self.obs, self._returns, self._lengths = (state[k].numpy().copy() for k in ("obs", "returns", "lengths"))
        else:
            say("These episodes cannot be replayed (EnvPool, an ignored seed or a very long one): starting fresh ones.")
            self.obs = self._envs.reset()[0]


class _Replayable(gym.Wrapper[Any, Any, Any, Any]):
    """Seeds every episode from (run seed, environment, episode number) and keeps the actions since."""

    def __init__(self, env: PlainEnv, seed: int, index: int) -> None:
        super().__init__(env)
        self._key, self._number = (seed, index), -1
        self._taken: list[Any] = []
        self.to_replay: tuple[int, Any] | None = None  # a `history` for the next reset to go through

    def history(self) -> tuple[int, np.ndarray]:
        return self._number, np.array(self._taken)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        self._number, actions = self.to_replay or (self._number + 1, [])
        self.to_replay, self._taken = None, []
        obs, _ = self.env.reset(seed=derive_seed(*self._key, self._number))
        for action in actions:
            obs, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:  # it did not end here the first time
                return self.reset()
        return obs, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if len(self._taken) < _REPLAY_LIMIT:
            self._taken.append(action.copy())
        return self.env.step(action)


def _make_replayable(args: VectorArgs, images: bool, index: int, main_process: int) -> _Replayable:
    if os.getpid() != main_process:  # a signal to the whole group must leave the workers alive for the last save
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return _Replayable(make_env(args, images), args.seed, index)


class _Pool:
    """EnvPool, answering the calls that `Envs` makes of a Gymnasium vector environment."""

    def __init__(self, args: VectorArgs, model: PlainEnv, step: int) -> None:
        envpool = import_extra("envpool", "envpool")
        if args.env_id not in envpool.list_all_envs() or args.env_kwargs != "{}":
            raise UsageError(f"EnvPool has no {args.env_id}, and takes no --env-kwargs: use --vector sync")
        seeds = [derive_seed(args.seed, index, step) for index in range(args.num_envs)]
        limit = {"max_episode_steps": args.max_episode_steps} if args.max_episode_steps else {}
        self._pool = envpool.make_gymnasium(args.env_id, num_envs=args.num_envs, seed=seeds, **limit)
        if self._pool.observation_space.shape != model.sizes.obs_shape:
            raise UsageError(f"EnvPool's {args.env_id} has other observations than Gymnasium's: use --vector sync")
        self._model, self._obs = model, np.zeros((args.num_envs, model.sizes.obs_dim), np.float32)

    def reset(self, options: dict[str, Any] | None = None) -> tuple[np.ndarray]:
        obs, info = self._pool.reset(np.flatnonzero(options["reset_mask"]).astype(np.int32) if options else None)
        self._obs[info["env_id"]] = obs
        return (self._obs.copy(),)

    def step(self, actions: np.ndarray) -> Step:
        obs, reward, terminated, truncated, _ = self._pool.step(self._model.native_action(actions))
        self._obs[:] = obs
        return Step(self._obs.copy(), reward.astype(np.float64), terminated, truncated)

    def close(self) -> None:
        self._pool.close()

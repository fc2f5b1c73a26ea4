"""Copies of an environment that play side by side, for training and for evaluation. Who steps one changes no number."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from common.harness.envs.plain import PlainEnv
from common.harness.envs.workers import Workers
from common.harness.flags import VectorArgs
from common.harness.seeds import ANY_DEVICE, derive_seed, seed_everything
from common.harness.signals import pending


class Copies:
    """Each field of `board` has a row for each environment, in memory that the workers share.

    In `training`, an episode that ends is followed at once by the next, from (seed, environment, episode number).
    """

    def __init__(
        self,
        make: Callable[[], PlainEnv],
        model: PlainEnv,
        count: int,
        processes: int,
        training: VectorArgs | None = None,
    ) -> None:
        self.model, sizes = model, model.sizes
        obs_type = model.observation_space.dtype
        fields = [
            ("playing", bool),
            ("cut", bool),  # whether the last episode ended only at `step_cap`
            ("action", np.int64 if sizes.discrete else float, model.action_space.shape),
            ("mask", bool, model.mask.shape),  # of the legal choices in the state that is next acted in
            ("obs", obs_type, sizes.obs_shape),
            ("reward", float),
            ("terminated", bool),
            ("truncated", bool),
            ("info", float, (len(model.info_keys),)),  # what is logged of an episode's last, or NaN
            ("episode", np.int64),
            ("first_obs", obs_type, sizes.obs_shape),
        ]
        row_type = np.dtype(fields, align=True)
        memory = multiprocessing.RawArray("b", count * row_type.itemsize)  # it has no name, so no kill leaves it behind
        self.board = _fields(memory, row_type, slice(None))
        edges = [count * part // processes for part in range(processes + 1)]  # this process's share is never longer
        self._parts = [slice(*ends) for ends in pairwise(edges) if ends[0] < ends[1]]
        share = partial(_Share, make, memory, row_type, training.seed if training else None, os.getpid())
        isolated = training is not None and training.vector == "async"
        self._workers = Workers([partial(share, part) for part in self._parts], isolated)

    def begin(self, seeds: list[int], states: Sequence[Any] = ()) -> np.ndarray:
        """The first observations of new episodes, in as many copies as there are seeds, after loading any `states`."""
        self._workers.call("begin", [(seeds[part], states[part]) for part in self._parts])
        return self.board["first_obs"][: len(seeds)].copy()

    def evaluate_from_now(self, step_cap: int) -> None:
        """Go back to the first state, start no episode unasked, and cut one that has no time limit at `step_cap`."""
        self._workers.call("evaluate_from_now", [(step_cap,)] * len(self._parts))

    def step(self, actions: np.ndarray, playing: np.ndarray | bool = True) -> list[np.ndarray]:
        """Observations, rewards, terminated and truncated. Rows that are not `playing` keep their last."""
        self.board["action"][:] = np.reshape(actions, self.board["action"].shape)
        self.board["playing"][:] = playing
        pending.obey()
        self._workers.call("step")
        return [self.board[name].copy() for name in ("obs", "reward", "terminated", "truncated")]

    def logged_info(self, row: int) -> dict[str, float]:
        values = zip(self.model.info_keys, self.board["info"][row].tolist(), strict=True)
        return {key: value for key, value in values if not np.isnan(value)}

    def gather(self, name: str) -> list[Any]:
        """This attribute of each copy."""
        return [item for share in self._workers.call("gather", [(name,)] * len(self._parts)) for item in share]

    def close(self) -> None:
        self._workers.close()


def _fields(memory: Any, row_type: Any, rows: slice) -> dict[str, np.ndarray]:
    table = np.frombuffer(memory, row_type)[rows]
    return {name: table[name] for name in row_type.names}


class _Share:
    """The environments of one process."""

    def __init__(self, make: Any, memory: Any, row_type: Any, seed: int | None, main_pid: int, rows: slice) -> None:
        self._board, self._first, self._seed = _fields(memory, row_type, rows), rows.start, seed
        self._in_a_worker = os.getpid() != main_pid
        self._envs: list[PlainEnv] = []
        try:
            self._envs.extend(make() for _ in range(rows.start, rows.stop))
        except BaseException:
            self.close()
            raise

    def begin(self, seeds: list[int], states: Sequence[Any]) -> None:
        if seeds and self._in_a_worker:  # or after a resume its global generators would repeat the run's start
            seed_everything(seeds[0] + 1, ANY_DEVICE)
        for env, state in zip(self._envs, states, strict=False):
            env.load_own_state(state)
        for row, seed in enumerate(seeds):
            self._board["first_obs"][row], _ = self._envs[row].reset(seed=seed)
            self._board["mask"][row] = self._envs[row].mask

    def evaluate_from_now(self, step_cap: int) -> None:
        self._seed = None
        for env in self._envs:
            env.rewind().step_cap = step_cap

    def step(self) -> None:
        board = self._board
        actions = self._envs[0].native_action(board["action"])
        obs, rewards, terminated, truncated = board["obs"], board["reward"], board["terminated"], board["truncated"]
        for row in board["playing"].nonzero()[0].tolist():
            outcome = self._envs[row].step_native(actions[row])
            obs[row], rewards[row], terminated[row], truncated[row], _ = outcome
            if outcome[2] or outcome[3]:
                self._end_episode(row)
        if board["mask"].size:
            board["mask"][:] = [env.mask for env in self._envs]

    def _end_episode(self, row: int) -> None:
        board, env = self._board, self._envs[row]
        info = env.logged_info()
        board["info"][row] = [info.get(key, np.nan) for key in env.info_keys]
        board["cut"][row] = env.was_cut
        if self._seed is not None:
            board["episode"][row] += 1
            seed = derive_seed(self._seed, self._first + row, int(board["episode"][row]))
            board["first_obs"][row], _ = env.reset(seed=seed)

    def gather(self, name: str) -> list[Any]:
        return [getattr(env, name) for env in self._envs]

    def close(self) -> None:
        for env in self._envs:
            env.close()

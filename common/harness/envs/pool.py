"""--vector envpool."""

from typing import Any

import numpy as np

from common.harness.device import usable_cores
from common.harness.envs.plain import PlainEnv
from common.harness.errors import UsageError, import_extra
from common.harness.flags import VectorArgs
from common.harness.seeds import derive_seed


class Pool:
    """EnvPool, answering the same calls as a `Team` but for those that re-simulate an episode."""

    def __init__(self, args: VectorArgs, model: PlainEnv, step: int) -> None:
        envpool = import_extra("envpool", "envpool")
        if args.env_id not in envpool.list_all_envs() or args.env_kwargs != "{}":
            raise UsageError(f"EnvPool has no {args.env_id}, and takes no --env-kwargs: use --vector sync")
        threads = min(args.env_workers or usable_cores(), args.num_envs)
        seeds = [derive_seed(args.seed, index, step) for index in range(args.num_envs)]
        limit = {"max_episode_steps": args.max_episode_steps} if args.max_episode_steps else {}
        self._pool = envpool.make_gymnasium(args.env_id, num_envs=len(seeds), num_threads=threads, seed=seeds, **limit)
        if self._pool.observation_space.shape != model.sizes.obs_shape or model.sizes.masked:
            raise UsageError(
                f"EnvPool's {args.env_id} has other observations or masks than Gymnasium's: use --vector sync"
            )
        self._model = model
        self._info: dict[str, Any] = {}
        self._count = args.num_envs
        self.board = {"first_obs": np.zeros((args.num_envs, *model.sizes.obs_shape), np.float32)}
        self.board |= {"mask": np.ones((args.num_envs, 0), bool), "episode": np.zeros(args.num_envs, int)}
        self.place = f"{threads} EnvPool thread{'s' * (threads > 1)}"

    def reset(self, indices: np.ndarray | None = None) -> np.ndarray:
        obs, info = self._pool.reset(indices)
        return obs[np.argsort(info["env_id"])].astype(np.float32)

    def step(self, actions: np.ndarray) -> list[np.ndarray]:
        obs, reward, terminated, truncated, self._info = self._pool.step(self._model.native_action(actions))
        if len(ended := np.flatnonzero(terminated | truncated).astype(np.int32)):
            self.board["first_obs"][ended] = self.reset(ended)
        return [obs.astype(np.float32), reward.astype(np.float64), terminated, truncated]

    def logged_info(self, row: int) -> dict[str, float]:
        return self._model.logged_info(self.infos()[row])

    def infos(self) -> list[dict[str, Any]]:
        columns = {key: values for key, values in self._info.items() if isinstance(values, np.ndarray)}
        return [{key: values[index] for key, values in columns.items()} for index in range(self._count)]

    def close(self) -> None:
        self._pool.close()

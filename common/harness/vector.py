"""Environments stepped side by side: one kind of step on every back end, and a state that can be saved."""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from common.harness._workers import Crew, shares, usable_cores, worthwhile_processes
from common.harness.env import PlainEnv, derive_seed, make_env, require_finite
from common.harness.errors import UsageError, import_extra, say
from common.harness.flags import VectorArgs, note_idle
from common.logger import Episode

_REPLAY_LIMIT = 30_000  # the longest unfinished episode whose actions are kept for a resume
_History = tuple[int, np.ndarray]  # an episode's number in its environment, and the actions taken in it so far
_Ending = tuple[np.ndarray, dict[str, float]]  # the next episode's first observation, and the ended one's logged info


class Step(NamedTuple):
    next_obs: np.ndarray  # what the action led to, also at an episode's end
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Envs:
    """`obs` is what to act on next. Finished episodes are reset at once; no reset counts as a step."""

    def __init__(self, args: VectorArgs, images: bool = False) -> None:
        self._args, self._step = args, 0
        self._model = make_env(args, images)
        self.sizes = self._model.sizes
        if not _only_one(args):
            self._model.close()
        if args.vector in ("sync", "async"):
            note_idle(args, f"with --vector {args.vector}", "env_workers")
        self._envs: _Pool | _Gymnasium
        if args.vector == "envpool":
            self._envs = _Pool(args, self._model, self._step)
        else:
            self._envs = _Gymnasium(args, self._model, images)
        self._returns = np.zeros(args.num_envs)
        self._lengths = np.zeros(args.num_envs, np.int64)
        self._episodes: list[Episode] = []

    def __enter__(self) -> Self:
        try:
            self.obs: np.ndarray = self._envs.reset()
            require_finite("at step 0", observation=self.obs)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._envs.close()

    def __str__(self) -> str:
        count = self._args.num_envs
        return f"{count} environment{'s' * (count > 1)} in {self._envs.place}"

    def step(self, actions: np.ndarray) -> Step:
        self._step += len(actions)
        where = f"at step {self._step}"
        require_finite(where, action=actions)
        step, endings = self._envs.step(actions)
        require_finite(where, observation=step.next_obs, reward=step.reward)
        self.obs = step.next_obs
        self._returns += step.reward
        self._lengths += 1
        if endings:
            done = step.terminated | step.truncated
            first_obs, infos = zip(*endings, strict=True)
            for index, info in zip(np.flatnonzero(done).tolist(), infos, strict=True):
                self._episodes.append(Episode(self._step, index, self._returns[index], self._lengths[index], info))
            self._returns[done] = 0
            self._lengths[done] = 0
            self.obs = step.next_obs.copy()
            self.obs[done] = first_obs
            require_finite(where, observation=self.obs)
        return step

    def infos(self) -> list[dict[str, Any]]:
        """Each environment's `info` from the last step. They are fetched only when asked for."""
        return self._envs.infos()

    def pop_episodes(self) -> list[Episode]:
        """The episodes that have finished since the last call."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def state_dict(self) -> dict[str, Any]:
        histories = None if isinstance(self._envs, _Pool) else self._envs.histories()
        return dict(step=self._step, obs=self.obs, returns=self._returns, lengths=self._lengths, histories=histories)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A simulator cannot be pickled, but its episode can be replayed from the seed and the actions."""
        self._step, exact = state["step"], False
        if isinstance(self._envs, _Pool):
            self._envs.close()
            self._envs = _Pool(self._args, self._model, self._step)
        elif state["histories"]:
            obs = self._envs.replay([(number, np.array(taken.numpy())) for number, taken in state["histories"]])
            lengths = [len(taken) for _, taken in self._envs.histories()]
            exact = np.array_equal(obs, state["obs"].numpy()) and lengths == state["lengths"].tolist()
        if exact:
            self.obs, self._returns, self._lengths = (state[k].numpy().copy() for k in ("obs", "returns", "lengths"))
        else:
            say("These episodes cannot be replayed (EnvPool, an ignored seed or a very long one): starting fresh ones.")
            self.obs = self._envs.reset()


def _only_one(args: VectorArgs) -> bool:
    """Whether the environment that gave the sizes is also the one to train on: some can be opened only once."""
    return args.num_envs == 1 and not args.episodes and args.vector not in ("async", "envpool")


class _Gymnasium:
    """Gymnasium's environments, in shares. Who steps a share changes no number."""

    def __init__(self, args: VectorArgs, model: PlainEnv, images: bool) -> None:
        processes = {
            "auto": worthwhile_processes(args, model, args.num_envs),
            "sync": 1,
            "workers": args.env_workers or usable_cores(),
            "async": args.num_envs,
        }
        isolated = args.vector == "async"
        self._rows = shares(args.num_envs, processes[args.vector])
        made = [model] if _only_one(args) else []
        self._crew = Crew([partial(_Share, args, images, rows, made) for rows in self._rows], isolated)
        self.place = f"{len(self._rows)} processes" if self._rows[1:] else "a worker" if isolated else "this process"

    def reset(self) -> np.ndarray:
        return np.concatenate(self._crew.call("reset"))

    def step(self, actions: np.ndarray) -> tuple[Step, list[_Ending]]:
        answers = self._crew.call("step", [(actions[rows],) for rows in self._rows])
        next_obs = np.concatenate([obs for obs, _, _ in answers])
        rewards, terminated, truncated = zip(*[row for _, rows, _ in answers for row in rows], strict=True)
        endings = [ending for _, _, share in answers for ending in share]
        return Step(next_obs, np.array(rewards), np.array(terminated), np.array(truncated)), endings

    def infos(self) -> list[dict[str, Any]]:
        return [info for share in self._crew.call("infos") for info in share]

    def histories(self) -> list[_History]:
        return [history for share in self._crew.call("histories") for history in share]

    def replay(self, histories: list[_History]) -> np.ndarray:
        return np.concatenate(self._crew.call("replay", [(histories[rows],) for rows in self._rows]))

    def close(self) -> None:
        self._crew.close()


class _Share:
    """The environments of one process. An episode is seeded from (run seed, environment, episode number)."""

    def __init__(self, args: VectorArgs, images: bool, rows: slice, made: list[PlainEnv]) -> None:
        self._keys = [(args.seed, index) for index in range(args.num_envs)[rows]]
        self._envs = made or [make_env(args, images) for _ in self._keys]
        self._numbers = [-1] * len(self._keys)
        self._taken: list[list[Any]] = [[] for _ in self._keys]

    def reset(self) -> np.ndarray:
        return np.array([self._begin(i) for i in range(len(self._envs))])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, list[tuple[float, bool, bool]], list[_Ending]]:
        actions = np.array(actions)  # the histories keep its rows
        native_actions = self._envs[0].native_action(actions)
        next_obs, outcomes, endings = [], [], []
        for i, env in enumerate(self._envs):
            if len(self._taken[i]) < _REPLAY_LIMIT:
                self._taken[i].append(actions[i])
            obs, reward, terminated, truncated, _ = env._step_native(native_actions[i])
            next_obs.append(obs)
            outcomes.append((reward, terminated, truncated))
            if terminated or truncated:
                endings.append((self._begin(i), env.logged_info()))
        return np.array(next_obs), outcomes, endings

    def infos(self) -> list[dict[str, Any]]:
        return [env._info for env in self._envs]

    def histories(self) -> list[_History]:
        return [(number, np.array(taken)) for number, taken in zip(self._numbers, self._taken, strict=True)]

    def replay(self, histories: list[_History]) -> np.ndarray:
        return np.array([self._replay(i, *history) for i, history in enumerate(histories)])

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _begin(self, i: int) -> np.ndarray:
        self._numbers[i] += 1
        self._taken[i] = []
        return self._envs[i].reset(seed=derive_seed(*self._keys[i], self._numbers[i]))[0]

    def _replay(self, i: int, number: int, actions: np.ndarray) -> np.ndarray:
        self._numbers[i] = number - 1
        obs = self._begin(i)
        for action in actions:
            obs, _, terminated, truncated, _ = self._envs[i].step(action)
            if terminated or truncated:  # it did not end here the first time
                return self._begin(i)
        self._taken[i] = list(actions)
        return obs


class _Pool:
    """EnvPool, answering the same calls as `_Gymnasium` but for the replay."""

    def __init__(self, args: VectorArgs, model: PlainEnv, step: int) -> None:
        envpool = import_extra("envpool", "envpool")
        if args.env_id not in envpool.list_all_envs() or args.env_kwargs != "{}":
            raise UsageError(f"EnvPool has no {args.env_id}, and takes no --env-kwargs: use --vector sync")
        threads = min(args.env_workers or usable_cores(), args.num_envs)
        seeds = [derive_seed(args.seed, index, step) for index in range(args.num_envs)]
        limit = {"max_episode_steps": args.max_episode_steps} if args.max_episode_steps else {}
        self._pool = envpool.make_gymnasium(args.env_id, num_envs=len(seeds), num_threads=threads, seed=seeds, **limit)
        if self._pool.observation_space.shape != model.sizes.obs_shape:
            raise UsageError(f"EnvPool's {args.env_id} has other observations than Gymnasium's: use --vector sync")
        self._model = model
        self._info: dict[str, Any] = {}
        self._count = args.num_envs
        self.place = f"{threads} EnvPool thread{'s' * (threads > 1)}"

    def reset(self, indices: np.ndarray | None = None) -> np.ndarray:
        obs, info = self._pool.reset(indices)
        return obs[np.argsort(info["env_id"])].astype(np.float32)

    def step(self, actions: np.ndarray) -> tuple[Step, list[_Ending]]:
        obs, reward, terminated, truncated, self._info = self._pool.step(self._model.native_action(actions))
        step = Step(obs.astype(np.float32), reward.astype(np.float64), terminated, truncated)
        ended = np.flatnonzero(terminated | truncated).astype(np.int32)
        if not len(ended):
            return step, []
        infos = self.infos()
        logged = [self._model.logged_info(infos[index]) for index in ended]
        return step, list(zip(self.reset(ended), logged, strict=True))

    def infos(self) -> list[dict[str, Any]]:
        columns = {key: values for key, values in self._info.items() if isinstance(values, np.ndarray)}
        return [{key: values[index] for key, values in columns.items()} for index in range(self._count)]

    def close(self) -> None:
        self._pool.close()

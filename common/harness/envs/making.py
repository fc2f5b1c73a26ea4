"""Making one environment, with its time limit."""

import importlib
import json
import operator
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import gymnasium as gym

from common.harness.envs import atari
from common.harness.envs.contract import CheckedStep, Guard, layers
from common.harness.envs.plain import PlainEnv
from common.harness.errors import UsageError, first_line, say
from common.harness.flags import RunArgs
from common.harness.seeds import seeded

# Wrappers that would leave a policy blind, or report a return that is not the task's
_REFUSED = {
    gym.wrappers.ClipAction: "hides the actions' bounds, to which they are clipped anyway",
    gym.wrappers.NormalizeObservation: "starts afresh in every copy, whereas the agent saves its own statistics",
    gym.wrappers.NormalizeReward: "hides the task's returns, and the scripts scale rewards themselves",
}
_only: dict[int, dict[str | None, PlainEnv]] = {}  # for each run that has one copy, that copy by its render mode


@contextmanager
def one_copy(args: RunArgs) -> Iterator[None]:
    """In this block, the first copy of a user's environment outlives its `close`, and `make_env` hands it out again."""
    _only[id(args.known)] = {}
    try:
        yield
    finally:
        for env in _only.pop(id(args.known)).values():
            env.close_for_good()


def make_env(args: RunArgs, images: bool = False, render_mode: str | None = None) -> PlainEnv:
    """With `images`, uint8 pictures keep their shape; otherwise they are flattened like anything else."""
    only = _only.get(id(args.known))
    if only and all(env.closed for env in only.values()):
        if render_mode in only:
            return only[render_mode].rewind()
        only.popitem()[1].close_for_good()
    alone = getattr(args, "num_envs", 1) == 1  # a constructor may draw the task, so a lone copy gets the same draws
    with seeded(args.known.seed) if alone else nullcontext():
        env = _make(args, images, render_mode)
    if only == {} and not is_stock(args.env_id):
        only[render_mode], env.stays_open = env, True
    return env


def _make(args: RunArgs, images: bool, render_mode: str | None) -> PlainEnv:
    kwargs = json.loads(args.env_kwargs) | ({"render_mode": render_mode} if render_mode else {})
    if "max_episode_steps" in kwargs:
        raise UsageError("the time limit has a flag of its own: move it from --env-kwargs to --max-episode-steps")
    guard: Any = operator.call if is_stock(args.env_id) else Guard()  # a guard adds two system calls to each step
    stickiness = 0.0 if args.raw_frames else atari.take_stickiness(args.env_id, kwargs)
    env = guard(_gym_make, args.env_id, kwargs)
    try:
        limit = args.max_episode_steps or (env.spec and env.spec.max_episode_steps) or 0
        for wrapper in layers(env):
            for kind, harm in _REFUSED.items():
                if isinstance(wrapper, kind) and not args.known.saved:
                    raise UsageError(f"{args.env_id} has the wrapper {kind.__name__}, which {harm}: remove it")
            if isinstance(wrapper, gym.wrappers.TimeLimit):
                wrapper.env = CheckedStep(wrapper.env, args.env_id)
                if args.max_episode_steps:  # which replaces every limit of the environment's own
                    wrapper._max_episode_steps = sys.maxsize
        if not args.raw_frames and atari.shows_raw_frames(env):
            env = atari.preprocess(env, kwargs.get("frameskip"), stickiness)
        return PlainEnv(env, args, images, guard, limit)
    except BaseException:
        guard(env.close)
        raise


def is_stock(env_id: str) -> bool:
    """Whether this is one of Gymnasium's or ALE's own tasks, whose copies are independent. It registers ALE's games."""
    atari.register_games(env_id)
    name = env_id.removeprefix("ale_py:").removeprefix("gymnasium:")
    makers = [spec.entry_point for spec in gym.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    return any(str(maker).startswith(("gymnasium.", "ale_py.")) for maker in makers)


def _gym_make(env_id: str, kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    try:
        with warnings.catch_warnings(), ExitStack() as stack:
            package = env_id.rpartition(":")[0].partition(".")[0]
            if package and package not in sys.modules and not find_spec(package):
                sys.path.append(here := os.getcwd())  # and no longer: it may be somebody else's run folder
                stack.callback(sys.path.remove, here)
            if env_id.startswith("HalfCheetah"):
                _quieten_mujoco(stack)
            warnings.filterwarnings("ignore", ".*(is out of date|not in the possible render_modes)")
            return gym.make(env_id, disable_env_checker=True, **kwargs)
    except Exception as error:
        cause = error.__cause__ or error.__context__ or error  # Gymnasium raises some anew
        bad_keyword = any(f"keyword argument '{key}'" in str(cause) for key in kwargs)
        if _from_users_code(cause) and not (bad_keyword or isinstance(error, gym.error.Error)):
            raise
        unknown = isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound)
        if unknown and "gym" in sys.modules:
            cure = "--env-id; if it is registered with the old `gym` package, port it to Gymnasium or wrap it in Shimmy"
        elif unknown and ":" not in env_id:
            cure = f"--env-id; if a package registers it, write package:{env_id}"
        elif unknown:
            cure = f'--env-id, and that the module calls gymnasium.register("{env_id.partition(":")[2]}", YourClass)'
        elif "render_mode" in str(error):
            cure = 'that it takes `render_mode`, and lists that mode in metadata["render_modes"]'
        elif "mujoco" in str(error).lower() and re.search(r"^[^:]*-v[23]$", env_id):
            cure = "--env-id (MuJoCo tasks are -v4 or -v5)"
        else:
            cure = "--env-id and --env-kwargs" if kwargs or isinstance(error, TypeError) else "--env-id"
        raise UsageError(f"cannot make {env_id}: {first_line(error).rstrip('.')}. Check {cure}.") from None


def _from_users_code(error: BaseException) -> bool:
    libraries = ("<frozen", __file__, *(os.path.dirname(module.__file__ or "") + os.sep for module in (gym, importlib)))
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, SyntaxError) or any(not frame.filename.startswith(libraries) for frame in frames)


def _quieten_mujoco(stack: ExitStack) -> None:
    """MuJoCo prints, and writes to a file in the current folder, that HalfCheetah's model has an outdated setting."""
    import mujoco  # only now: it reads MUJOCO_GL as it loads

    stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
    mujoco.set_mju_user_warning(lambda text: None if "settotalmass" in text else say(f"MuJoCo: {text}"))

"""The flags of a resumed, played or fine-tuned run: its saved ones, but for those that the user has given anew."""

import dataclasses
import json
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

from common.harness.envs.making import is_stock
from common.harness.envs.plain import LONGEST_EPISODE
from common.harness.errors import UsageError, say
from common.harness.flags import Known, RunArgs, VectorArgs, checked_flags, flag, flags_of
from common.harness.runs.checkpoint import checkpoint_path, load_checkpoint, opened

_Args = TypeVar("_Args", bound=RunArgs)
_SENDING = ("track", "wandb_project_name", "wandb_entity", "ray_address")  # a stored run never chooses where data goes
_NEVER_SAVED = ("run_dir", "resume", "play", "stochastic", "save_trajectories", "export", "given", *_SENDING)
_TASK = ("env_id", "env_kwargs", "max_episode_steps")


def resolve(args: _Args, algorithm: str) -> _Args:
    """A checked copy of `args`, in which --resume, --play and --init-from have filled in a run's saved flags."""
    args = checked_flags(args)
    args.known = Known()
    given = {name: value for name, value in flags_of(args).items() if name in args.given}
    if args.play:
        args = _played(args, given, _read(args.play, algorithm, required=True))
    elif args.resume and (saved := _read(args.resume, algorithm, required=False)):
        args = _resumed(args, given, saved)
    elif args.init_from:
        args = _new(_fine_tuned(args, given, _read(args.init_from, algorithm, required=True)), given)
    elif args.resume and "env_id" not in given:
        raise UsageError(f"there is no run in {args.resume}: check the path, or add --env-id to start one there")
    else:
        args = _new(args, given)
    if isinstance(args, VectorArgs) and args.cuda_graphs:
        args.compile = args.cuda_graphs = given.get("compile", True)
        if not args.compile and "cuda_graphs" in given:
            raise UsageError("--cuda-graphs are made by torch.compile: drop --no-compile")
    vars(args)["given"] = tuple(given)
    return args


def _known(training: RunArgs, **known: Any) -> Known:
    """A played episode is cut where none of the training's could have lasted."""
    step_cap = min(max(Known.step_cap, training.longest_episode()), LONGEST_EPISODE)
    return dataclasses.replace(Known(seed=training.seed, step_cap=step_cap), **known)


def _new(args: _Args, given: dict[str, Any]) -> _Args:
    """With the defaults that depend on other flags."""
    fitted = _one_copy(args) | args.fitted_defaults()
    vars(args).update({name: value for name, value in fitted.items() if name not in given})
    args.compile = given.get("compile", args.worth_compiling())
    args.known = _known(args, sizes=args.known.sizes, saved=args.known.saved)
    return args


def _one_copy(args: Any) -> dict[str, int]:
    """Copies of a user's environment may share an engine or a data set. So there is one, unless more are asked for."""
    if is_stock(args.env_id) or not hasattr(args, "num_envs") or ("num_envs" in args.given and args.num_envs > 1):
        return {}
    rollout = {"num_steps": args.num_steps * type(args).num_envs} if hasattr(args, "num_steps") else {}
    return {"num_envs": 1, "eval_every": 0, **rollout}


def _fine_tuned(args: _Args, given: dict[str, Any], saved: dict[str, Any]) -> _Args:
    """With that run's network, and its task unless another is given."""
    source = restore(type(args), saved["args"])
    _refuse_changes(args.init_from, source, {name: given[name] for name in args.NETWORK if name in given})
    same_task = given.get("env_id", source.env_id) == source.env_id
    for name in args.NETWORK + ((*_TASK, "raw_frames") if same_task else ()):
        setattr(args, name, given.get(name, getattr(source, name)))
    if same_task:
        args.env_kwargs = _merged(source.env_kwargs, args.env_kwargs)
    _refuse_its_code(args.env_id, given, args.init_from)
    args.known = Known({name: saved["sizes"][name] for name in ("choices", "stretched")}, saved=same_task)
    return args


def _resumed(args: _Args, given: dict[str, Any], saved: dict[str, Any]) -> _Args:
    if dropped := [flag(name) for name in _SENDING if saved["args"].get(name) and name not in given]:
        say(f"This run had {', '.join(dropped)}, which a resume uses only if you give them again.")
    before = restore(type(args), saved["args"])
    limit_comes_or_goes = not (before.max_episode_steps and args.max_episode_steps)
    args = _changed(before, given, saved, args.resume, free=("max_episode_steps",) * limit_comes_or_goes)
    if "sizes" in saved:
        args.known = _known(args, sizes=saved["sizes"], saved=True)
    elif args.init_from:  # it died before its first checkpoint
        _fine_tuned(args, flags_of(args), _read(args.init_from, saved["algorithm"], required=True))
    return args if "sizes" in saved else _new(args, flags_of(args))


def _played(args: _Args, given: dict[str, Any], saved: dict[str, Any]) -> _Args:
    """How the training used its machine says nothing about this one, nor one task's settings about another."""
    training = restore(type(args), saved["args"])
    unsaved = args.CHANGEABLE + (_TASK if given.get("env_id", training.env_id) != training.env_id else ())
    defaults = {name: value for name, value in flags_of(type(args)()).items() if name in unsaved}
    args = _changed(dataclasses.replace(training, **defaults), given, saved, args.play, free=("seed", *_TASK))
    if (args.env_id, args.env_kwargs) == (training.env_id, training.env_kwargs):
        args.known = _known(training, sizes=saved["sizes"], saved=True, **saved.get("played", {}))
    else:
        saved["sizes"].pop("masked", None)  # another task may have masks where this had none, or the reverse
        args.known = _known(training, sizes=saved["sizes"], saved=True)
    return args


def _changed(before: _Args, given: dict[str, Any], saved: dict[str, Any], folder: Any, free: tuple[str, ...]) -> _Args:
    """A saved run's flags, with those that were given anew."""
    given = given | {"env_kwargs": _merged(before.env_kwargs, given.get("env_kwargs", "{}"))}
    fixed = (before.WHEN_UNSAVED | saved["args"]).keys() - {*before.CHANGEABLE, *_NEVER_SAVED, *free}
    _refuse_changes(folder, before, {name: value for name, value in given.items() if name in fixed})
    if unknown := sorted(saved["args"].keys() - flags_of(before).keys()):
        say(f"Ignoring saved flags that this script does not have: {', '.join(map(flag, unknown))}")
    _refuse_its_code(before.env_id, given, folder)
    before.device = None if "cuda" in given else before.device
    return type(before)(**flags_of(before) | given)


def _refuse_changes(folder: Any, saved: RunArgs, given: dict[str, Any]) -> None:
    for name, value in given.items():
        if value != (before := getattr(saved, name)):
            raise UsageError(f"{folder} has {flag(name)} {before}, not {value}: drop the flag, or start a new run")


def _refuse_its_code(env_id: str, given: dict[str, Any], origin: Any) -> None:
    """Gymnasium imports the module in `module:Id`, and each package above it. None may come from the run's folder."""
    folder = checkpoint_path(origin).parent.resolve()
    names = env_id.rpartition(":")[0].split(".")
    for root in (".", *sys.path) if ":" in env_id and "env_id" not in given else ():
        for depth, name in enumerate(names):
            package = Path(root, *names[:depth]).resolve()
            file = getattr(PathFinder.find_spec(name, [str(package)]), "origin", None)
            if file and any(place.is_relative_to(folder) for place in (package, Path(file).parent.resolve())):
                raise UsageError(f"{origin} would run code from its own folder: to allow that, give --env-id {env_id}")


def _merged(saved: str, given: str) -> str:
    """Of two --env-kwargs, key by key."""
    both = json.loads(saved) | json.loads(given)
    return saved if both == json.loads(saved) else json.dumps(both)


def restore(args_class: type[_Args], flags: dict[str, Any]) -> _Args:
    """Saved flags as an `Args`. One that is new since the save takes its value in `WHEN_UNSAVED`, or its default."""
    flags = args_class.WHEN_UNSAVED | flags
    fields = [field for field in dataclasses.fields(args_class) if field.name in flags]
    values: dict[str, Any] = {
        f.name: tuple(flags[f.name]) if type(f.default) is tuple else flags[f.name] for f in fields
    }
    return args_class(**{name: value for name, value in values.items() if name not in _NEVER_SAVED})


def _read(folder: str, algorithm: str, required: bool) -> dict[str, Any]:
    """A run's checkpoint; or its args.json, if it died before the first one; or nothing."""
    path = Path(folder, "args.json")
    try:
        if required or checkpoint_path(folder) == Path(folder) or checkpoint_path(folder).exists():
            return load_checkpoint(folder, algorithm)
        return opened(json.loads(path.read_text(encoding="utf-8")), path, algorithm) if path.exists() else {}
    except OSError as error:
        raise UsageError(f"cannot read {error.filename} ({error.strerror}): check its permissions") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is damaged or not ours, and there is no checkpoint: use another folder") from None

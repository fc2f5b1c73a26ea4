"""The flags of a resumed, played or fine-tuned run: its saved ones, but for those that the user has given anew."""

import dataclasses
import json
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

from common.harness.envs.making import is_stock
from common.harness.errors import UsageError, say
from common.harness.flags import Known, RunArgs, VectorArgs, checked_flags, flag, flags_of
from common.harness.runs.checkpoint import check_algorithm, checkpoint_path, load_checkpoint
from common.harness.runs.upgrade import upgrade

_Args = TypeVar("_Args", bound=RunArgs)
_SENDING = ("track", "wandb_project_name", "wandb_entity", "ray_address")  # a stored run never chooses where data goes
_NEVER_SAVED = ("run_dir", "resume", "play", "stochastic", "save_trajectories", "export", "given", *_SENDING)
_TASK = ("env_id", "env_kwargs", "max_episode_steps")


def resolve(args: _Args, algorithm: str) -> _Args:
    """A checked copy of `args`, in which --resume, --play and --init-from have filled in a run's saved flags."""
    args, known = checked_flags(args), Known()
    given = {name: value for name, value in flags_of(args).items() if name in args.given}
    folder = args.play or args.resume
    if saved := _read(Path(folder), algorithm, required=bool(args.play)) if folder else {}:
        args = _go_on(args, given, saved["args"])
    elif args.resume and "env_id" not in given and not args.init_from:
        raise UsageError(f"there is no run in {folder}: check the path, or add --env-id to start one there")
    if "sizes" in saved:
        known = Known(saved["sizes"], saved=True, step_cap=saved.get("step_cap") if args.play else None)
        if any(getattr(args, name) != saved["args"].get(name) for name in ("env_id", "env_kwargs")):
            known.sizes.pop("masked", None)  # another task may have masks where this had none, or the reverse
    elif args.init_from:
        source = _read(Path(args.init_from), algorithm, required=True)
        if not saved:
            _inherit(args, given, source["args"])
        known.sizes = {name: source["sizes"][name] for name in ("choices", "stretched")}
        known.saved = args.env_id == source["args"]["env_id"]
    if "env_id" not in given and (origin := folder if saved else args.init_from):
        _refuse_its_code(args.env_id, Path(origin))
    if not saved:
        fitted = _one_copy(args) | args.fitted_defaults()
        vars(args).update({name: value for name, value in fitted.items() if name not in given})
        args.compile = given.get("compile", args.worth_compiling())
    if isinstance(args, VectorArgs) and args.cuda_graphs:
        args.compile = args.cuda_graphs = given.get("compile", True)
        if not args.compile and "cuda_graphs" in given:
            raise UsageError("--cuda-graphs are made by torch.compile: drop --no-compile")
    vars(args).update(given=tuple(given), known=known)
    return args


def _one_copy(args: Any) -> dict[str, int]:
    """Copies of a user's environment may share an engine or a data set. So there is one, unless more are asked for."""
    if is_stock(args.env_id) or not hasattr(args, "num_envs"):
        return {}
    if "num_envs" in args.given:
        return {"eval_every": 0} if args.num_envs == 1 else {}
    rollout = {"num_steps": args.num_steps * args.num_envs} if hasattr(args, "num_steps") else {}
    return {"num_envs": 1, "eval_every": 0, **rollout}


def _refuse_its_code(env_id: str, origin: Path) -> None:
    """Gymnasium imports the module in `module:Id`, and each package above it. None may come from the run's folder."""
    folder = checkpoint_path(origin).parent.resolve()
    names = env_id.rpartition(":")[0].split(".")
    for root in (".", *sys.path) if ":" in env_id else ():
        for depth, name in enumerate(names):
            package = Path(root, *names[:depth]).resolve()
            inside = package.is_relative_to(folder) or (package / name).resolve().is_relative_to(folder)
            if inside and PathFinder.find_spec(name, [str(package)]):
                raise UsageError(f"{origin} would run code from its own folder: to allow that, give --env-id {env_id}")


def _go_on(args: _Args, given: dict[str, Any], flags: dict[str, Any]) -> _Args:
    """--resume or --play."""
    folder, defaults, flags = args.play or args.resume, flags_of(type(args)()), args.WHEN_UNSAVED | flags
    saved = flags_of(restore(type(args), flags))
    free = args.CHANGEABLE + _NEVER_SAVED + (("seed", *_TASK) if args.play else ())
    free += () if saved["max_episode_steps"] and args.max_episode_steps else ("max_episode_steps",)
    if args.play:  # how the training run used its machine says nothing about this one
        saved |= {name: defaults[name] for name in args.CHANGEABLE if name in defaults}
    elif dropped := [flag(name) for name in _SENDING if flags.get(name) and name not in given]:
        say(f"This run had {', '.join(dropped)}, which a resume uses only if you give them again.")
    if args.play and given.get("env_id", saved["env_id"]) != saved["env_id"]:  # nor one task's settings about another
        saved |= {name: defaults[name] for name in _TASK}
    given = given | {"env_kwargs": _merged(saved["env_kwargs"], given.get("env_kwargs", "{}"))}
    for name, value in given.items():
        if name in flags and name not in free and value != saved[name]:
            raise UsageError(f"{folder} has {flag(name)} {saved[name]}, not {value}: drop the flag, or start a new run")
    if unknown := sorted(flags.keys() - defaults.keys()):
        say(f"Ignoring saved flags that this script does not have: {', '.join(map(flag, unknown))}")
    if "cuda" in given:
        saved["device"] = None
    return type(args)(**saved | given)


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


def _inherit(args: RunArgs, given: dict[str, Any], flags: dict[str, Any]) -> None:
    """--init-from: take that run's network, and its task unless another is given."""
    source = restore(type(args), flags)
    for name in args.NETWORK:
        saved = getattr(source, name)
        if given.get(name, saved) != saved:
            raise UsageError(f"{args.init_from} has {flag(name)} {saved}, not {given[name]}: drop the flag")
    same_task = given.get("env_id", source.env_id) == source.env_id
    for name in args.NETWORK + ((*_TASK, "raw_frames") if same_task else ()):
        setattr(args, name, given.get(name, getattr(source, name)))
    if same_task:
        args.env_kwargs = _merged(source.env_kwargs, args.env_kwargs)


def _read(folder: Path, algorithm: str, required: bool) -> dict[str, Any]:
    """A run's checkpoint; or its args.json, if it died before the first one; or nothing."""
    path = folder / "args.json"
    try:
        if required or checkpoint_path(folder) == folder or checkpoint_path(folder).exists():
            return load_checkpoint(folder, algorithm)
        if not path.exists():
            return {}
        record = json.loads(path.read_text(encoding="utf-8"))
        check_algorithm(path, record["algorithm"], algorithm)
        return upgrade(record)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename} ({error.strerror}): check its permissions") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is damaged or not ours, and there is no checkpoint: use another folder") from None

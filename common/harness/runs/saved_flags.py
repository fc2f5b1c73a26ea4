"""The flags of a resumed, played or fine-tuned run: its saved ones, but for those that the user has given anew."""

import dataclasses
import json
from pathlib import Path
from typing import Any, TypeVar

from common.harness.errors import UsageError, say
from common.harness.flags import RunArgs, VectorArgs, checked, flag
from common.harness.runs.checkpoint import check_algorithm, load_checkpoint, names_a_checkpoint
from common.harness.runs.upgrade import upgrade

_Args = TypeVar("_Args", bound=RunArgs)
_NEVER_SAVED = ("run_dir", "resume", "play", "stochastic", "save_trajectories", "export")
_TASK = ("env_id", "env_kwargs", "max_episode_steps")


def resolve(args: _Args, algorithm: str) -> _Args:
    """A checked copy of `args`, in which --resume, --play and --init-from have filled in a run's saved flags."""
    args, defaults = checked(args), dataclasses.asdict(type(args)())
    given = {k: v for k, v in dataclasses.asdict(args).items() if k in vars(args)["_given"] or v != defaults[k]}
    folder = args.play or args.resume
    known = {}  # how a saved policy reads the task's spaces
    if folder and (saved := _read(Path(folder), algorithm, type(args), required=bool(args.play))):
        args = _go_on(args, given, saved["args"])
        if "sizes" in saved:
            known = saved["sizes"] | {"saved": True, "step_cap": saved.get("step_cap") if args.play else None}
            if any(getattr(args, name) != saved["args"].get(name) for name in ("env_id", "env_kwargs")):
                known.pop("masked", None)  # another task may have masks where this had none, or the reverse
    elif args.resume and "env_id" not in given and not args.init_from:
        raise UsageError(f"there is no run in {folder}: check the path, or add --env-id to start one there")
    else:
        if args.init_from:
            _inherit(args, given, _read(Path(args.init_from), algorithm, type(args), required=True)["args"])
        args.compile = given.get("compile", args.worth_compiling())
    if args.init_from and not known:
        sizes = _read(Path(args.init_from), algorithm, type(args), required=True)["sizes"]
        known = {name: sizes[name] for name in ("choices", "stretched")}
    if isinstance(args, VectorArgs) and args.cuda_graphs:
        args.compile = args.cuda_graphs = given.get("compile", True)
        if not args.compile and "cuda_graphs" in given:
            raise UsageError("--cuda-graphs are made by torch.compile: drop --no-compile")
    vars(args).update(_given=set(given), _known=known)
    return args


def _go_on(args: _Args, given: dict[str, Any], flags: dict[str, Any]) -> _Args:
    """--resume or --play."""
    folder, defaults, flags = args.play or args.resume, dataclasses.asdict(type(args)()), args.WHEN_UNSAVED | flags
    saved = dataclasses.asdict(restore(type(args), flags))
    free = args.CHANGEABLE + _NEVER_SAVED + (("seed", *_TASK) if args.play else ())
    free += () if saved["max_episode_steps"] else ("max_episode_steps",)
    if args.play:  # how the training run used its machine says nothing about this one
        saved |= {name: defaults[name] for name in args.CHANGEABLE if name in defaults}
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


def _read(folder: Path, algorithm: str, args_class: type[RunArgs], required: bool) -> dict[str, Any]:
    """A run's checkpoint; or its args.json, if it died before the first one; or nothing."""
    path = folder / "args.json"
    try:
        if required or (folder.suffix == ".pt" and names_a_checkpoint(folder)) or (folder / "checkpoint.pt").exists():
            return upgrade(load_checkpoint(folder, algorithm), args_class)
        if not path.exists():
            return {}
        record = json.loads(path.read_text(encoding="utf-8"))
        check_algorithm(path, record["algorithm"], algorithm)
        return upgrade(record, args_class)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename} ({error.strerror}): check its permissions") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is damaged or not ours, and there is no checkpoint: use another folder") from None

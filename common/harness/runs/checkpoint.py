"""Checkpoint files: written atomically, verified on loading, and unable to run code."""

import copy
import errno
import os
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.harness.errors import TrainingError, UsageError
from common.harness.files import atomic
from common.harness.limits import out_of_memory
from common.harness.runs.upgrade import FORMAT, upgrade


def portable(value: Any, name: str = "checkpoint") -> Any:
    """`value` as CPU tensors and plain values, which is all that `weights_only=True` loads."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().contiguous()
        # torch.save writes a slice's whole storage; the trip through numpy cuts it to size without a copy.
        return torch.from_numpy(value.numpy()) if value.untyped_storage().nbytes() > value.nbytes else value
    if isinstance(value, np.ndarray):
        return torch.tensor(value.copy())
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {portable(key, name): portable(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(portable(item, name) for item in value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TrainingError(f"cannot save {name}, a {type(value).__name__}: keep tensors, arrays and plain values only")


def save_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    content = portable({"format": FORMAT, **checkpoint})
    numbered = path.with_stem(f"{path.stem}_{checkpoint.get('step')}")
    try:
        with atomic(path, instead=numbered) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise TrainingError(f"cannot write {path} ({cause}): make room or mend the path, then --resume") from None


def load_checkpoint(path: str | Path, algorithm: str) -> dict[str, Any]:
    """The checkpoint in a run folder or file. Its tensors are mapped, so that a large buffer is not doubled."""
    path = checkpoint_path(path)
    try:
        status = path.stat()
        _verify(path, (status.st_ino, status.st_size, status.st_ctime_ns))
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        checkpoint["format"] = int(checkpoint["format"])
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"there is no checkpoint at {path}: give the folder of a run that has saved one") from None
    except Exception as error:  # damage surfaces as almost any exception
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EIO):
            raise UsageError(f"cannot read {path} ({error.strerror}): check its permissions and its disk") from None
        if out_of_memory(error):
            raise UsageError(f"{path} is too large for this process's memory: raise that, or use best.pt") from None
        cause = f"{path} is damaged or is not a readable-rl checkpoint ({type(error).__name__})"
        raise UsageError(f"{cause}: restore it from a backup or a numbered copy (--keep-checkpoints)") from None
    return opened(checkpoint, path, algorithm)


def opened(saved: dict[str, Any], path: Path, algorithm: str) -> dict[str, Any]:
    """A checkpoint or an args.json in today's format, if this script can open it."""
    if saved.get("format", 0) > FORMAT:
        raise UsageError(f"{path} has format {saved['format']}, newer than our {FORMAT}: upgrade readable-rl")
    if (owner := saved["algorithm"]) != algorithm:
        raise UsageError(f"{path} belongs to {owner}, not to {algorithm}: open it with {owner}.py")
    return upgrade(saved)


def checkpoint_path(path: str | Path) -> Path:
    """`path`, if it is a file or a missing `.pt` one. Otherwise it is a run folder, and this is its checkpoint."""
    is_file = os.path.isfile(path) or (Path(path).suffix == ".pt" and not os.path.isdir(path))
    return Path(path) if is_file else Path(path, "checkpoint.pt")


@lru_cache(maxsize=2)  # a run reads its flags and then its state, and a checkpoint may hold gigabytes
def _verify(path: Path, _version: object) -> None:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load does not look at the checksums
            raise zipfile.BadZipFile


def load_weights(target: Any, state: Any) -> None:
    """Put a saved state into a module, an optimizer or a tensor."""
    load = target.detach().copy_ if isinstance(target, torch.Tensor) else target.load_state_dict
    try:
        load(copy.deepcopy(state))  # or an optimizer would hold on to the mapped file
    except (RuntimeError, ValueError) as error:
        if out_of_memory(error):
            raise
        name = type(target).__name__
        raise UsageError(f"the saved {name} does not fit this script's: use the script in the run folder") from None

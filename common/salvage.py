"""Setting files aside, so that nothing is lost."""

import time
from pathlib import Path


def aside(path: Path) -> Path:
    """A name that nothing reads or overwrites. TensorBoard would read any that has "tfevents" in it."""
    return path.with_name(f"{path.name.replace('tfevents', 'cut')}.{time.time_ns() // 1000}.old")


def set_aside(path: Path) -> None:
    if path.exists():
        path.replace(aside(path))

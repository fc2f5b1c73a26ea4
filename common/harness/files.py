"""Files that are never half written, and never overwritten by mistake."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from common.harness.errors import UsageError, say


@contextmanager
def atomic(path: Path, instead: Path | None = None) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once it is whole and on the disk; or `instead`, while `path` cannot be."""
    temporary = path.with_name(path.name + ".tmp")
    try:
        temporary.unlink(missing_ok=True)  # it might be a link
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for _ in range(10):
            with suppress(PermissionError):  # Windows does not replace a file that another process is reading
                temporary.replace(path)
                return
            time.sleep(0.2)
        temporary.replace(instead or path)
        if instead:
            say(f"{path} is open in another process, so this save is {instead}.")
    finally:
        temporary.unlink(missing_ok=True)


def require_new_file(path: Path, flag: str, *suffixes: str) -> None:
    if os.path.exists(path):
        raise UsageError(f"{flag} never replaces a file, and {path} exists: give another name")
    if path.suffix not in suffixes or not os.path.isdir(path.parent):
        raise UsageError(f"{flag} needs a new {' or '.join(suffixes)} file in a folder that exists, not {path}")
    require_writable(path.parent, flag)


def require_writable(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"{flag} cannot write to {folder} ({error.strerror}): use a folder of your own") from None

"""What a resume may drop from a run folder. The one rule: only rows that the run has written again.

So what follows a checkpoint in a log is first moved to a file of its own, which `drop_repeated` deletes if the run
repeats it. Rows from hardware, a user's notes and everything else stay, as *.old.
"""

import os
import re
import shutil
import time
import zlib
from pathlib import Path
from typing import NamedTuple

_CLOCKS = (b"seconds", b"Time")  # the columns in which a repeated row differs


class Mark(NamedTuple):
    """How far a log had been written."""

    size: int
    crc: int | None  # of those bytes, if it is known


def _aside(path: Path, offset: int | None) -> Path:
    """A name that nothing reads or overwrites. TensorBoard would read any that has "tfevents" in it."""
    origin = "" if offset is None else f".from_{offset}"
    return path.with_name(f"{path.name.replace('tfevents', 'cut')}{origin}.{time.time_ns() // 1000}.old")


def set_aside(path: Path, until_repeated: bool = False) -> None:
    if path.exists():
        path.replace(_aside(path, 0 if until_repeated else None))


def cut_back(path: Path, mark: Mark, table: bool) -> Mark | None:
    """Move what follows the mark aside. If the log has changed before the mark, move all of it, and return None."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        header, crc, block = file.readline(mark.size) if table else b"", 0, b""
        file.seek(0)
        while more := file.read(min(1 << 20, mark.size - file.tell())):
            crc, block = zlib.crc32(more, crc), more
        plausible = not table or (block.endswith(b"\n") and not header.endswith(b"\r\n"))
        unchanged = file.tell() == mark.size and (plausible if mark.crc is None else crc == mark.crc)
        if unchanged and file.peek(1):
            with _aside(path, mark.size if table else None).open("wb") as rest:
                rest.write(header)
                shutil.copyfileobj(file, rest)
                rest.flush()
                os.fsync(rest.fileno())
    if not unchanged:
        set_aside(path)
        return None
    os.truncate(path, mark.size)
    return Mark(mark.size, crc)


def drop_repeated(table: Path) -> None:
    for rest in table.parent.glob("*.from_*.old"):
        match = re.fullmatch(rf"{re.escape(table.name)}\.from_(\d+)\.\d+\.old", rest.name)
        if match and _repeats(table, int(match[1]), rest):
            rest.unlink()


def _repeats(table: Path, offset: int, rest: Path) -> bool:
    """Whether `table` has every row of `rest` again, from `offset` on. A kill may have torn the last."""
    with table.open("rb") as new, rest.open("rb") as old:
        header = new.readline()
        rows_size = rest.stat().st_size - len(header)
        if old.readline(len(header)) != header or table.stat().st_size - offset < 0.9 * rows_size:
            return False
        clocks = [place for place, name in enumerate(header.rstrip().split(b"\t")) if name in _CLOCKS]
        new.seek(max(offset, len(header)))

        def timeless(line: bytes) -> bytes:
            cells = line.split(b"\t")
            for place in (place for place in clocks if place < len(cells)):
                cells[place] = cells[place].lstrip(b"0123456789.")
            return b"\t".join(cells)

        return all(timeless(new.readline()).startswith(timeless(line)) for line in old)

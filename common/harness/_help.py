"""--help: the flags under the comments that head them in `Args`, a script's own first."""

import dataclasses
import inspect
import re
import sys
import textwrap
from typing import Any, Literal, get_args, get_origin, get_type_hints

# In the source of an `Args`: a comment that heads some flags, or a flag and its docstring.
_HEADING_OR_FLAG = re.compile(r'^    # (.+)\n|^    (\w+): .*\n(?:    """((?s:.*?))""")?', re.MULTILINE)


def help_text(args_class: Any, description: str | None) -> str:
    defaults = dataclasses.asdict(args_class())
    hints = get_type_hints(args_class)
    groups: dict[str, list[str]] = {}
    listed = set()
    for owner in filter(dataclasses.is_dataclass, inspect.getmro(args_class)):
        heading = "Other flags"
        for comment, name, meaning in _HEADING_OR_FLAG.findall(inspect.getsource(owner)):  # type: ignore[arg-type]
            heading = comment or heading
            if name in defaults and name not in listed:
                listed.add(name)
                groups.setdefault(heading, []).append(_entry(name, hints[name], defaults[name], meaning))
    for name in defaults.keys() - listed:  # laid out in a way that the pattern does not know
        groups.setdefault("Other flags", []).append(_entry(name, hints[name], defaults[name], ""))
    sections = [(description or "").strip(), *("\n".join([heading, *entries]) for heading, entries in groups.items())]
    encoding = sys.stdout.encoding or "utf-8"
    return "\n\n".join(sections).encode(encoding, "replace").decode(encoding)


def _entry(name: str, hint: Any, default: Any, meaning: str) -> str:
    spelled = name.replace("_", "-")
    if hint is bool:
        usage, default = f"--{spelled}, --no-{spelled}", "on" if default else "off"
    elif get_origin(hint) is Literal:
        usage = f"--{spelled} {'|'.join(map(str, get_args(hint)))}"
    else:
        usage = f"--{spelled} {getattr((*get_args(hint), hint)[0], '__name__', 'value').upper()}"
        usage += " ..." * (get_origin(hint) is tuple)
    text = " ".join(meaning.split()) + ("" if default in (None, ()) else f" (default: {default})")
    return f"  {usage}\n" + textwrap.fill(text, 100, initial_indent=" " * 8, subsequent_indent=" " * 8)

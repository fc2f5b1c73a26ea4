"""The docs' commands name files and flags that exist, with values in range. They are parsed here, and not run."""

import re
import shlex

import pytest
from helpers import ROOT, SHIPPED, load

from common.harness.flags import checked_flags, parse

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
READERS_OWN = {"sac.py", "dqn.py"}  # which a recipe tells the reader to make


def commands(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"python (\S+\.py[^`\n]*)", text)]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_a_pages_commands_parse(page):
    for path, *argv in commands(page):
        assert path in READERS_OWN or (ROOT / path).is_file(), path
        if (name := (ROOT / path).stem) in SHIPPED:
            checked_flags(parse(load(name).Args, argv=argv))

"""The copies that the diffs of docs/modifying.md make."""

import re

from helpers import ROOT, edited_source

# A copy's name: the script that it starts from, and the page's sections
RECIPES = {
    "final_state": ("ppo_kwng", "An embedding of whole trajectories"),
    "sac": ("plain_td3", "TD3 into SAC"),
    "dqn": ("plain_td3", "TD3 into DQN"),
    "n_steps": ("plain_td3", "n-step returns"),
    "sac_with_n_steps": ("plain_td3", "TD3 into SAC", "n-step returns"),
    "layer_norm": ("plain_td3", "LayerNorm in the critics"),
    "resets": ("plain_td3", "Resetting the networks"),
}


def spelled_out(old, source):
    """The text that a diff removes, with each line `...` replaced by the lines that it stands for."""
    found = re.search(".*?".join(map(re.escape, re.split(r"(?m)^ *\.\.\.\n", old))), source, re.DOTALL)
    assert found, old
    return found[0]


def source_of(recipe):
    name, *headings = RECIPES[recipe]
    page, edits = (ROOT / "docs/modifying.md").read_text(encoding="utf-8"), []
    for heading in headings:
        section = page.partition(f"## {heading}\n")[2].partition("\n## ")[0]
        diffs = re.findall(r"```diff\n(.*?)```", section, re.DOTALL)
        assert diffs, heading
        for lines in (diff.splitlines(keepends=True) for diff in diffs):
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            edits.append((spelled_out(old, edited_source(name, *edits)), new))
    return edited_source(name, *edits)

"""Users' text in a Markdown table or a plot. It stays text: it adds no cell, row, markup or formula."""

import re

from common.logger import one_line


def markdown_row(*cells: object, verdict: str = "") -> str:
    """`verdict` is a last cell of our own, in Markdown."""
    markup = r"[\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_])"
    escaped = [re.sub(markup, r"\\\g<0>", one_line(cell)) for cell in cells]
    return "| " + " | ".join(escaped + [verdict] * bool(verdict)) + " |"


def plot_label(text: str) -> str:
    """Matplotlib reads $…$ as maths, and hides a legend's entry that starts with _."""
    return re.sub("^_", " _", one_line(text).replace("$", r"\$"))

"""Users' text in a line, a table or a plot. It stays text: it adds no cell, row, markup or formula."""

import re


def one_line(text: object) -> str:
    """With tabs, line breaks and other control characters spelled out, as in Python."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def tsv_cell(value: object) -> str:
    text = one_line(value)
    if isinstance(value, str) and re.match(r"[=@]|[+-](?![\d.]+$)", text):  # a spreadsheet would run it
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if '"' in text else text


def markdown_row(*cells: object, verdict: str = "") -> str:
    """`verdict` is a last cell of our own, in Markdown."""
    markup = r"[\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_])"
    escaped = [re.sub(markup, r"\\\g<0>", one_line(cell)) for cell in cells]
    return "| " + " | ".join(escaped + [verdict] * bool(verdict)) + " |"


def plot_label(text: str) -> str:
    """Matplotlib reads $…$ as maths, and hides a legend's entry that starts with _."""
    return re.sub("^_", " _", one_line(text).replace("$", r"\$"))

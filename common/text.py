"""Users' text in a line or a table. It stays text: it adds no cell, row or formula."""

import re


def one_line(text: object) -> str:
    """With tabs, line breaks and other control characters spelled out, as in Python."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def tsv_cell(value: object) -> str:
    text = one_line(value)
    if isinstance(value, str) and re.match(r"[=@]|[+-](?![\d.]+$)", text):  # a spreadsheet would run it
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if '"' in text else text

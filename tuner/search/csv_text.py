"""Splits CSV text, as people and spreadsheets save it, into rows."""

import csv
import io
import re
from collections.abc import Iterator

from tuner.spec.errors import InputError

_FREE_TEXT = re.compile(r'(?<![^\r\n])# [^\r\n]*|"[^"]*"')
"""Comments and quoted cells, which may hold any sign and so say nothing of the delimiter."""


def csv_rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is neither empty nor a comment."""
    delimiter = max(",;\t", key=_FREE_TEXT.sub("", text).count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("# "):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from None

"""How commands print."""

import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence

_MOST_FOLDED = 500
"""Rich takes a millisecond to fit a row to the terminal, so longer tables are left to wrap."""
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters spelled out, so that stored text cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    print(printable(text))


def complain(text: str) -> None:
    """An error or a note, on standard error."""
    print(f"tuner: {printable(text)}", file=sys.stderr)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are plain text, never markup, and are never cut short. None shows as a dash."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
    total = sum(widths) + 3 * len(widths) - 1
    if sys.stdout.isatty() and total > shutil.get_terminal_size().columns and len(cells) <= _MOST_FOLDED:
        return _print_folded(columns, cells)
    head, *lines = (" " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, *cells))
    print(head, "-" * total, *lines, sep="\n")


def _print_folded(columns: Sequence[str], cells: list[list[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD, show_edge=False)
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)

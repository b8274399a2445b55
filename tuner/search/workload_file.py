"""Parses a workload file, in CSV, JSON or YAML, into rows of named text with their line numbers."""

from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from tuner.runtime.files import read_bounded
from tuner.search.csv_text import csv_rows
from tuner.spec.errors import InputError

MAX_FILE_BYTES = 1 << 20
MAX_FIELDS = 128
SUFFIXES = (".csv", ".tsv", ".json", ".yaml", ".yml")


class Cell(NamedTuple):
    name: str
    value: str
    line: int


class Row(NamedTuple):
    """One problem, as the file spells it."""

    line: int
    cells: list[Cell]


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a file that ends in one of `SUFFIXES`. An `InputError` names the line, but not the file."""
    text, suffix = read_bounded(path, MAX_FILE_BYTES, "split it").decode("utf-8-sig"), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _table(text)
    return _json(text) if suffix == ".json" else _yaml(text)


def _table(text: str) -> Iterator[Row]:
    """A header and its rows. Lines above the header that hold one cell, such as a title, are passed over."""
    rows = list(csv_rows(text))
    start = next((i for i, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1), 0)
    for line, cells in rows[start + 1 :]:
        header_line, header = rows[start]
        named = list(zip(chain(header, repeat("")), cells, strict=False))
        if stray := [cell for name, cell in named if cell and not name]:
            raise InputError(
                f"line {line}: {stray[0]!r:.60} is under no name in the header, on line {header_line}"
            )
        yield Row(line, [Cell(name, cell, line) for name, cell in named])


def _json(text: str) -> Iterator[Row]:
    """JSON is YAML but for its tabs, and only the YAML parser keeps line numbers."""
    return _yaml(text.replace("\t", " "))


def _yaml(text: str) -> Iterator[Row]:
    import yaml

    known: dict[Any, list[Cell]] = {}
    try:
        for root in yaml.compose_all(text, yaml.SafeLoader):
            if not isinstance(root, yaml.SequenceNode):
                raise InputError(
                    f"line {root.start_mark.line + 1}: write a list of problems, each with its fields"
                )
            for node in dict.fromkeys(root.value):  # An alias of a whole problem adds nothing.
                yield Row(node.start_mark.line + 1, _cells(node, known))
    except yaml.MarkedYAMLError as error:
        raise InputError(
            f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it cannot be parsed: {error}") from None


def _cells(node: Any, known: dict[Any, list[Cell]]) -> list[Cell]:
    """A mapping's cells. Aliases let a short file name one mapping very often, so each is read once."""
    if node in known:
        return known[node]
    start = node.start_mark.line + 1
    if node.id != "mapping":
        raise InputError(f"line {start}: write a problem as names and values, like rows: 4096")
    own: list[Cell] = []
    merged: dict[str, Cell] = {}
    for name, value in node.value:
        line = name.start_mark.line + 1
        if name.tag.endswith(":merge") and value.id == "mapping":
            merged = {cell.name: cell for cell in _cells(value, known)} | merged
        elif name.id == value.id == "scalar":
            kind, text = value.tag.rpartition(":")[2], value.value.strip()
            truth = str(text.lower() in ("true", "yes", "on"))
            own.append(Cell(name.value.strip(), {"null": "", "bool": truth}.get(kind, text), line))
        else:
            raise InputError(f"line {line}: a field takes one plain value: write one problem for each")
        if len(own) + len(merged) > MAX_FIELDS:
            raise InputError(f"line {start}: a problem has at most {MAX_FIELDS} fields")
    given = {cell.name for cell in own}
    known[node] = own + [cell for cell in merged.values() if cell.name not in given]
    return known[node]

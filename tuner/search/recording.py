"""Reads a recorded space: a CSV file with a time for every legal config."""

import bz2
import gzip
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.search.csv_text import csv_rows
from tuner.search.space import Space
from tuner.spec.config import Config, config_key
from tuner.spec.errors import InputError

MAX_BYTES = 32 << 20
MAX_CONFIGS, MAX_KNOBS = 250_000, 64
_OPENERS: dict[str, Callable[..., Any]] = {".xz": lzma.open, ".gz": gzip.open, ".bz2": bz2.open}
_NOT_KNOBS = ("", "ms", "stdev_ms", "compile_ms", "cost")
_NO_TIME = ("", "nan", "inf", "infinity", "na", "n/a", "#n/a", "null", "none")
_WORDS = {"": None, "true": True, "false": False}
_Row = tuple[int, dict[str, str]]


@dataclass(frozen=True)
class Recording:
    space: Space
    times: list[float | None]
    """Milliseconds, in the order of the space: None where the config failed."""
    costs: list[float] | None

    def time(self, config: Config) -> float | None:
        return self.times[self.space.positions[config_key(config)]]


def read_recording(path: Path) -> Recording:
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"it holds more than {MAX_BYTES >> 20} MiB of text: record a smaller space")
        return _parse(data.decode("utf-8-sig"))
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text: save it as UTF-8 CSV, plain or compressed as {', '.join(_OPENERS)}"
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(text: str) -> Recording:
    lines = csv_rows(text)
    names = _header(lines)
    rows = list(_rows(lines, names))
    if not rows:
        raise InputError("there is no config below the header")
    times = [None if row["ms"].lower() in _NO_TIME else _positive(line, row, "ms") for line, row in rows]
    if not any(times):
        raise InputError("no config has a time in the ms column")
    priced = any(row.get("cost") for _, row in rows)
    costs = [_positive(line, row, "cost") for line, row in rows] if priced else None
    return Recording(Space(_configs(rows, names)), times, costs)


def _header(lines: Iterator[tuple[int, list[str]]]) -> list[str]:
    """The first row that names `ms`. Whatever stands above it, such as a title, is passed over."""
    for line, cells in lines:
        names = [re.sub(r"\s+", "_", cell.lower()) for cell in cells]
        if "ms" in names:
            if len(knobs := [name for name in names if name not in _NOT_KNOBS]) > MAX_KNOBS or not knobs:
                raise InputError(f"line {line} names {len(knobs)} knobs: give 1 to {MAX_KNOBS} before ms")
            if twice := next((name for name in filter(None, names) if names.count(name) > 1), None):
                raise InputError(f"line {line} names {twice!r:.60} twice: keep one")
            return names
    raise InputError("there is no header with an ms column: name the knobs, then ms")


def _rows(lines: Iterator[tuple[int, list[str]]], names: list[str]) -> Iterator[_Row]:
    named = {column: name for column, name in enumerate(names) if name}
    for count, (line, cells) in enumerate(lines):
        if count == MAX_CONFIGS:
            raise InputError(f"it lists more than {MAX_CONFIGS} configs: record a smaller space")
        if len(cells) <= max(named) or any(cells[len(names) :]):
            raise InputError(f"line {line} does not have the header's {len(names)} cells: {cells!r:.60}")
        yield line, {name: cells[column] for column, name in named.items()}


def _configs(rows: list[_Row], names: list[str]) -> list[dict[str, Any]]:
    """The knobs stand before `ms`. Later columns count as knobs only if rows are otherwise alike."""
    values = {cell: _value(cell) for cell in {cell for _, row in rows for cell in row.values()}}
    for columns in (names[: names.index("ms")], names):
        knobs = sorted(name for name in columns if name not in _NOT_KNOBS)
        first: dict[tuple[Any, ...], int] = {}
        for line, row in rows:
            if (earlier := first.setdefault(tuple(values[row[knob]] for knob in knobs), line)) != line:
                break
        else:
            return [dict(zip(knobs, config, strict=True)) for config in first]
    raise InputError(f"lines {earlier} and {line} hold the same config: keep one")


def _value(cell: str) -> Any:
    """A number, a boolean, None for an empty cell, a tuple for `2x1` or `(2, 1)`, or else the text."""
    if re.fullmatch(r"\d+(x\d+)+|[(\[]\d+(, ?\d+)+[)\]]", cell):
        return tuple(map(_value, re.findall(r"\d+", cell)))
    number = _number(cell)
    if not math.isfinite(number):
        return _WORDS.get(cell.lower(), cell)
    return int(number) if number.is_integer() else number


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _positive(line: int, row: dict[str, str], name: str) -> float:
    if not 0 < (number := _number(row[name])) < math.inf:
        failure = ", or nothing for a config that failed" if name == "ms" else ""
        raise InputError(
            f"line {line}: {name} is {row[name]!r:.60}: write a number above zero with a decimal point, "
            f"like 12.5{failure}"
        )
    return number

"""The export format: files, pushes, snapshots and the shipped winners are all written and read here.

A document has a list of winners and a list of trials, with a line for each item. In memory an item is a row
of named values that begins with its key, where nested JSON stays text. A snapshot's items have fewer fields.
"""

import json
import marshal
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, Final, TypeVar

from tuner.spec.errors import InputError
from tuner.spec.gpus import model_name
from tuner.spec.json_stream import members
from tuner.spec.keys import bucket_text, canonical

FORMAT: Final = "cutedsl-tuner"
FORMAT_VERSION: Final = 1
KEY_FIELDS = ("op", "version", "arch", "gpu", "exact", "ranges")
_MEASURED = (*KEY_FIELDS, "config", "source_hash", "toolchain", "measured_at")
WINNER_FIELDS = (*_MEASURED, "time_us", "heuristic_us", "floor_us", "final", "live")
TRIAL_FIELDS = (*_MEASURED, "uid", "problem", "outcome", "time_us", "error")
NO_FINAL = '{"finalists":[],"points":[]}'
"""What a brief export has in place of a winner's final."""
_NESTED = ("config", "problem", "final", "live")
_OPTIONAL: dict[str, Any] = {"heuristic_us": None, "floor_us": None, "measured_at": 0.0, "live": None}
_MOST_MEMBERS = 16
_FOREIGN = "it was not written by `tuner export` or `tuner serve`"
_TRIALS = '\n],"trials":['

Item = tuple[str, str]
"""The list that something belongs in, `winners` or `trials`, and its JSON."""
Row = TypeVar("Row")


def document(revision: int, items: Iterable[Item]) -> Iterator[str]:
    """The text, in pieces. The winners must come before the trials."""
    yield f'{{"format":"{FORMAT}","format_version":{FORMAT_VERSION},"revision":{revision},\n"winners":['
    last = None
    for name, text in items:
        yield f"{',' if name == last else _TRIALS * (name == 'trials')}\n{text}"
        last = name
    yield "\n]}\n"


@cache
def item_writer(fields: tuple[str, ...]) -> Callable[[Sequence[Any]], str]:
    """A function from a row of these fields to its JSON. A `live` that is None is left out."""
    quote = lru_cache(4096)(json.dumps)

    def writer_of(name: str) -> Callable[[Any], str]:
        if name in _NESTED or _is_number(name):
            return str
        return json.dumps if name == "error" else quote  # An error's text is long, and seldom repeats.

    rest = [(f',"{name}":', writer_of(name)) for name in fields[len(KEY_FIELDS) :]]

    def write(row: Sequence[Any]) -> str:
        op, version, arch, gpu, exact, ranges, *values = row
        key = f'"op":{quote(op)},"version":{version},"arch":{quote(arch)},"gpu":{quote(gpu)}'
        texts = [
            label + ("null" if value is None else text_of(value))
            for (label, text_of), value in zip(rest, values, strict=True)
            if value is not None or label != ',"live":'
        ]
        return f'{{{key},"bucket":{bucket_text(exact, ranges)}{"".join(texts)}}}'

    return write


def read_document(pieces: Iterable[bytes], read_list: Callable[[str, Iterator[Any]], Any]) -> dict[str, Any]:
    """The members of a snapshot or an export, once its name and version are found right.

    `read_list` takes the name and the items of the winners and of the trials, and returns what to keep.
    """
    data: dict[str, Any] = {}
    for count, (name, value) in enumerate(members(pieces), 1):
        if count > _MOST_MEMBERS:
            raise InputError(_FOREIGN)
        if isinstance(value, Iterator) and name in ("winners", "trials"):
            value = read_list(name, value)
        elif isinstance(value, Iterator):
            if any(place > _MOST_MEMBERS for place, _ in enumerate(value)):
                raise InputError(_FOREIGN)
            value = []
        elif isinstance(value, dict):
            value = {}  # No member is an object, so there is no need to hold this one.
        data[name] = value
        if name == "format_version" and data.get("format") == FORMAT and value != FORMAT_VERSION:
            break
    if data.get("format") != FORMAT:
        raise InputError(_FOREIGN)
    if (found := data.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"its format version is {found!r:.20}, not {FORMAT_VERSION}: is it from a newer release?"
        )
    return data


def read_items(name: str, items: Iterable[Any], kind: type[Row]) -> Iterator[Row]:
    """The items of the list `name` as named tuples of this kind, checked as far as dispatch needs."""
    text_of = _memoised(lambda data: canonical(_typed(data, dict)))
    readers = [
        (field, text_of if field in _NESTED else _number if _is_number(field) else _text)
        for field in kind._fields[len(KEY_FIELDS) :]  # type: ignore[attr-defined]
    ]
    for number, data in enumerate(items):
        try:
            key = _key(data, text_of)
            values = [
                _OPTIONAL[field] if field in _OPTIONAL and not data.get(field) else read(data[field])
                for field, read in readers
            ]
            row = kind(*key, *values)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            fault = f"lacks {error}" if isinstance(error, KeyError) else "has a malformed value"
            raise InputError(f"{name}.{number} {fault}") from None
        yield row


def narrowed(content: bytes, op: str, exact: str) -> bytes:
    """A document with only the winners that may have this operator and these exact fields, found unparsed."""
    winners = content.partition(_TRIALS.encode())[0]
    lines = re.findall(rb'\n(\{"op":"%s",.*\})' % re.escape(op.encode()), winners)
    for field in exact[1:-1].encode().split(b","):
        lines = [line for line in lines if field in line]
    return content[: content.find(b"[") + 1] + b",".join(lines) + b"]}"


def _is_number(field: str) -> bool:
    return field.endswith(("_us", "_at"))


def _key(data: Mapping[str, Any], text_of: Callable[[Any], str]) -> tuple[Any, ...]:
    exact = dict(_typed(data["bucket"], dict))
    ranges = {name: exact.pop(name) for name, value in data["bucket"].items() if type(value) is list}
    for low, high in ranges.values():
        if not 0 <= _typed(low, int) <= _typed(high, int) < 2**63:
            raise ValueError
    op, version, arch = _text(data["op"]), _typed(data["version"], int), _text(data["arch"])
    return op, version, arch, model_name(data["gpu"]), text_of(exact), text_of(ranges)


def _number(value: Any) -> float:
    if not 0 <= value < 1e300:
        raise ValueError
    return float(value)


def _text(value: Any) -> str:
    return _typed(value, str)


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _memoised(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For JSON data, which cannot be hashed. Most configs and bucket halves repeat from winner to winner."""
    known: dict[bytes, Any] = {}

    def call(data: Any) -> Any:
        if (key := marshal.dumps(data, 2)) not in known:
            known[key] = function(data)
        return known[key]

    return call

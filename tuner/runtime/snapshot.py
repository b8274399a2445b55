"""The winners that stand at one revision, in memory and as JSON."""

from __future__ import annotations

import hashlib
import json
import marshal
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from tuner.spec.entry import FORMAT, FORMAT_VERSION, Entry
from tuner.spec.errors import InputError
from tuner.spec.gpus import model_name
from tuner.spec.keys import bucket_text, canonical

Family = tuple[str, int, str, str]
"""An operator, its version, an architecture and a bucket's exact fields. Its winners are neighbours."""


class Snapshot:
    """Never changed once handed out, so threads share it freely."""

    def __init__(self, revision: int = 0, entries: Iterable[Entry] = ()) -> None:
        self.revision = revision
        self.tag: object = None
        """Set by its source, to recognise it later."""
        families = defaultdict(list)
        for entry in entries:
            families[entry.op, entry.version, entry.arch, entry.exact].append(entry)
        self.families: Mapping[Family, list[Entry]] = dict(families)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for family in self.families.values() for entry in family)

    def __len__(self) -> int:
        return sum(map(len, self.families.values()))

    def advanced(self, revision: int, added: Iterable[Entry], retired: Iterable[Entry]) -> Snapshot:
        """A later snapshot, which shares with this one the families that did not change."""
        later, families = Snapshot(revision, added), dict(self.families)
        for family, entries in Snapshot(0, retired).families.items():
            gone = {(entry.gpu, entry.ranges) for entry in entries}
            families[family] = [one for one in families.get(family, ()) if (one.gpu, one.ranges) not in gone]
        for family, entries in later.families.items():
            families[family] = families.get(family, []) + entries
        later.families = {family: entries for family, entries in families.items() if entries}
        return later

    def for_device(self, arch: str, gpu: str | None) -> Snapshot:
        """Only the winners that can answer for this model, or for any model of the architecture."""
        families = (entries for family, entries in self.families.items() if family[2] == arch)
        return Snapshot(self.revision, (entry for entries in families for entry in serving(entries, gpu)))

    def encode(self) -> Iterator[bytes]:
        """JSON, in pieces. The same winners give the same bytes, whatever order they were loaded in."""
        head = f'"format":"{FORMAT}","format_version":{FORMAT_VERSION},"revision":{self.revision}'
        yield f'{{{head},"winners":['.encode()
        quote = cache(json.dumps)
        for number, family in enumerate(sorted(self.families)):
            winners = ",".join(_text(entry, quote) for entry in sorted(self.families[family]))
            yield f"{',' if number else ''}{winners}".encode()
        yield b"]}"

    @classmethod
    def decode(cls, content: bytes) -> Snapshot:
        """Read a snapshot or an export. Anything else is an `InputError`."""
        data = read_document(content)
        if type(data.get("revision")) is not int or type(data.get("winners")) is not list:
            raise InputError("it needs a whole number as its revision, and a list as its winners")
        text_of, entries = _memoised(canonical), []
        for number, winner in enumerate(data["winners"]):
            try:
                entries.append(_entry(winner, text_of))
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
                fault = f"lacks {error}" if isinstance(error, KeyError) else "has a malformed value"
                raise InputError(f"winners.{number} {fault}") from None
        return cls(data["revision"], entries)


def serving(family: Iterable[Entry], gpu: str | None) -> list[Entry]:
    """A model's own winners, and other models' winners of the buckets where it has none."""
    own = {entry.ranges for entry in family if entry.gpu == gpu}
    return [entry for entry in family if entry.gpu == gpu or entry.ranges not in own]


def etag(pieces: Iterable[bytes]) -> str:
    """A digest of the content, so that a client can work it out from its copy."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return f'"{digest.hexdigest()[:32]}"'


def read_document(content: bytes) -> dict[str, Any]:
    """The JSON of a snapshot or an export, once its name and version are found right."""
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError("it was not written by `tuner export` or `tuner serve`")
    if (found := data.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"its format version is {found!r:.20}, not {FORMAT_VERSION}: is it from a newer release?"
        )
    return data


def _text(one: Entry, quote: Callable[[str], str]) -> str:
    bucket = bucket_text(one.exact, one.ranges)
    return (
        f'{{"op":{quote(one.op)},"version":{one.version},"arch":{quote(one.arch)},"gpu":{quote(one.gpu)},'
        f'"bucket":{bucket},"config":{one.config},"source_hash":{quote(one.source_hash)},'
        f'"toolchain":{quote(one.toolchain)},"time_us":{one.time_us},'
        f'"heuristic_us":{one.heuristic_us or "null"},"floor_us":{one.floor_us or "null"}}}'
    )


def _memoised(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For JSON data, which cannot be hashed. Most configs and bucket halves repeat from winner to winner."""
    known: dict[bytes, Any] = {}

    def call(data: Any) -> Any:
        if (key := marshal.dumps(data, 2)) not in known:
            known[key] = function(data)
        return known[key]

    return call


def _entry(data: dict[str, Any], text_of: Callable[[Any], str]) -> Entry:
    exact = dict(_typed(data["bucket"], dict))
    ranges = {name: exact.pop(name) for name, value in data["bucket"].items() if type(value) is list}
    for low, high in ranges.values():
        if not 0 <= _typed(low, int) <= _typed(high, int) < 2**63:
            raise ValueError
    time_us, heuristic_us, floor_us = data["time_us"], data.get("heuristic_us"), data.get("floor_us")
    if not 0 <= time_us < 1e300:
        raise ValueError
    return Entry(
        _typed(data["op"], str),
        _typed(data["version"], int),
        _typed(data["arch"], str),
        model_name(data["gpu"]),
        text_of(exact),
        text_of(ranges),
        text_of(_typed(data["config"], dict)),
        _typed(data["source_hash"], str),
        _typed(data["toolchain"], str),
        float(time_us),
        float(heuristic_us) if heuristic_us else None,
        float(floor_us) if floor_us else None,
    )


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value

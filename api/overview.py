"""Sorts the standing winners for the dashboard: by operator and GPU, and then by shape."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from tuner.api.plots import Plot, lay_out
from tuner.db.connection import Database
from tuner.db.entries import measured_problems
from tuner.runtime.staleness import provenances_here, stale_entries
from tuner.spec import labels, registry
from tuner.spec.entry import Entry
from tuner.spec.errors import InputError, StorageError
from tuner.spec.keys import read_ranges
from tuner.spec.provenance import provenance
from tuner.spec.records import Key

# The product of this many 64-bit sizes still fits in a float.
_MOST_SIZES = 8


@dataclass(frozen=True)
class Group:
    """The winners of one operator on one model."""

    op: str
    arch: str
    gpu: str
    entries: list[Entry]
    gain: float | None
    over_floor: float | None
    stale: frozenset[Entry]

    @property
    def is_judged(self) -> bool:
        """Whether the service has the operator's code, without which it cannot tell what is stale."""
        return registry.find(self.op) is not None

    @property
    def size(self) -> int:
        return len(self.entries)


@dataclass(frozen=True)
class ShownFamily:
    label: str
    entries: list[Entry]
    leading: list[Entry]
    """One for each bucket. The others are of other sources."""
    plot: Plot | None


def groups(entries: Iterable[Entry]) -> list[Group]:
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.op, entry.arch, entry.gpu].append(entry)
    found = []
    for (op, arch, gpu), alike in sorted(grouped.items()):
        leading = one_for_each_bucket(alike)
        gain = mean_ratio(one.gain for one in leading)
        over_floor = mean_ratio(one.over_floor for one in leading)
        found.append(Group(op, arch, gpu, alike, gain, over_floor, frozenset(stale_entries(alike))))
    return found


def one_for_each_bucket(entries: Sequence[Entry]) -> list[Entry]:
    """For one operator and model: the winner that is fresh here, or else the newest."""
    here = provenances_here(entries[0].op) if entries else set()
    ranked = sorted(entries, key=lambda entry: (entry.provenance in here, entry.measured_at))
    return list({(entry.version, entry.exact, entry.ranges): entry for entry in ranked}.values())


def families(entries: Iterable[Entry]) -> list[list[Entry]]:
    """The winners that differ only in size, smallest first."""
    found = defaultdict(list)
    for entry in sorted(
        entries, key=lambda one: (-one.version, one.exact, read_ranges(one.ranges), -one.measured_at)
    ):
        found[entry.version, entry.exact].append(entry)
    return list(found.values())


def shown_family(entries: list[Entry], sizes: Mapping[Entry, float], with_version: bool) -> ShownFamily:
    key, leading = entries[0].key, sorted(one_for_each_bucket(entries), key=sizes.__getitem__)
    columns = {"floor": "floor_with_launch_us", "heuristic": "heuristic_us", "winner": "time_us"}
    series = {
        name: [(sizes[one], getattr(one, column)) for one in leading] for name, column in columns.items()
    }
    plot = lay_out(series, title, log_x=True) if (title := size_axis(key)) else None
    return ShownFamily(f"version {key.version}: " * with_version + family_label(key), entries, leading, plot)


def measured_sizes(database: Database, entries: Sequence[Entry]) -> dict[Entry, float]:
    """The product of the sizes that each was timed at, or of its bucket's top where that is not on record."""
    try:
        problems = measured_problems(database, entries)
    except StorageError:
        problems = {}
    sizes = {}
    for entry in entries:
        problem, ranges = problems.get(entry, {}), read_ranges(entry.ranges)[:_MOST_SIZES]
        found = (_within(problem.get(name), low, high) for name, low, high in ranges)
        sizes[entry] = math.prod(map(float, found))
    return sizes


def _within(size: object, low: int, high: int) -> int:
    return size if isinstance(size, int) and low <= size <= high else high


def differences(entry: Entry) -> list[tuple[str, str]]:
    """What the winner was measured on, beside what this installation has, wherever the two differ."""
    if not (op := registry.find(entry.op)):
        return []
    try:
        here = provenance(op.implementation(entry.to_json()["config"]))
    except InputError:
        return [(f"source {entry.source_hash}", "no such implementation")]
    pairs = (f"source {entry.source_hash}", f"source {here.source_hash}"), (entry.toolchain, here.toolchain)
    return [(theirs, ours) for theirs, ours in pairs if theirs != ours]


def family_label(key: Key) -> str:
    return labels.exact_label(key) or "default options"


def size_axis(key: Key) -> str:
    return " × ".join(name for name, _, _ in key.bucket.ranges)


def mean_ratio(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return geometric_mean(known) if known else None

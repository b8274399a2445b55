"""Sets two groups of one operator's winners side by side."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tuner.api.overview import family_label, mean_ratio, one_for_each_bucket, size_axis
from tuner.api.plots import Plot, lay_out
from tuner.spec.entry import Entry
from tuner.spec.keys import read_ranges
from tuner.spec.records import Key


@dataclass(frozen=True)
class Column:
    id: str
    label: str
    gpu: str
    entries: list[Entry]


@dataclass(frozen=True)
class Pair:
    """One bucket's winners in the two columns, each with the size that it was measured at."""

    key: Key
    a: Entry | None
    b: Entry | None
    a_size: float | None
    b_size: float | None

    @property
    def speedup(self) -> float | None:
        """Times at different sizes do not compare."""
        if self.a and self.b and self.b.time_us and self.a_size == self.b_size:
            return self.a.time_us / self.b.time_us
        return None


@dataclass(frozen=True)
class PairedFamily:
    label: str
    pairs: list[Pair]

    @property
    def plot(self) -> Plot | None:
        series = {
            "A": [(pair.a_size or 0, pair.a.time_us) for pair in self.pairs if pair.a],
            "B": [(pair.b_size or 0, pair.b.time_us) for pair in self.pairs if pair.b],
        }
        title = size_axis(self.pairs[0].key)
        return lay_out(series, title, log_x=True) if title else None


def columns(entries: Sequence[Entry]) -> list[Column]:
    """One for each GPU and version, and one more for each source that shares a bucket with another."""
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.arch, entry.gpu, entry.version].append(entry)
    found = []
    for (arch, gpu, version), alike in sorted(grouped.items()):
        name, label = f"{arch}/{gpu}/{version}", f"{gpu}, version {version}"
        found.append(Column(name, label, gpu, one_for_each_bucket(alike)))
        rivals = Counter((entry.exact, entry.ranges) for entry in alike)
        for source in sorted({entry.source_hash for entry in alike if rivals[entry.exact, entry.ranges] > 1}):
            own = [entry for entry in alike if entry.source_hash == source]
            found.append(Column(f"{name}/{source}", f"{label}, source {source}", gpu, own))
    return found


def choose(offered: Sequence[Column], a: str, b: str, gpu: str) -> tuple[Column, Column]:
    """The columns with these ids.

    By default A is the GPU's first, and B is the one that has a winner of its own in most of A's buckets.
    """
    by_id = {column.id: column for column in offered}
    first = by_id.get(a) or next((one for one in offered if one.gpu == gpu), max(offered, key=_size))
    own = {(entry.exact, entry.ranges): entry for entry in first.entries}

    def rivals(column: Column) -> tuple[int, bool]:
        differing = sum(own.get((one.exact, one.ranges), one) != one for one in column.entries)
        return differing, column is not first

    return first, by_id.get(b) or max(offered, key=rivals)


def _size(column: Column) -> int:
    return len(column.entries)


def paired(a: Column, b: Column, sizes: Mapping[Entry, float]) -> list[PairedFamily]:
    """The families that both columns have come first."""
    left, right = ({(one.exact, one.ranges): one for one in column.entries} for column in (a, b))
    families = defaultdict(list)
    for exact, _, ranges in sorted((exact, read_ranges(ranges), ranges) for exact, ranges in {*left, *right}):
        one, other = left.get((exact, ranges)), right.get((exact, ranges))
        key = (one or right[exact, ranges]).key
        families[exact].append(
            Pair(
                key,
                a=one,
                b=other,
                a_size=sizes[one] if one else None,
                b_size=sizes[other] if other else None,
            )
        )
    found = [PairedFamily(family_label(pairs[0].key), pairs) for pairs in families.values()]
    return sorted(found, key=lambda family: not any(pair.a and pair.b for pair in family.pairs))


def overall(families: Sequence[PairedFamily]) -> tuple[int, float | None]:
    """How many buckets compare, and B's mean speed over A's in them."""
    speedups = [pair.speedup for family in families for pair in family.pairs if pair.speedup]
    return len(speedups), mean_ratio(speedups)

"""Which stored winners were measured on other code, or with other compilers, than this process has."""

from collections.abc import Iterable
from functools import lru_cache

from tuner.spec import registry
from tuner.spec.entry import Entry
from tuner.spec.errors import InputError
from tuner.spec.keys import exact_text, ranges_text, read_exact, read_ranges
from tuner.spec.operator import Operator
from tuner.spec.provenance import provenance
from tuner.spec.records import Provenance


def provenances_here(name: str) -> set[Provenance]:
    """What fresh results of this operator would carry; nothing if this process does not know it."""
    op = registry.find(name)
    return set(map(provenance, op.implementations)) if op else set()


def is_stale(name: str, source_hash: str, toolchain: str) -> bool | None:
    """None for an operator that this process does not know."""
    here = provenances_here(name)
    return Provenance(source_hash, toolchain) not in here if here else None


def stale_entries(entries: Iterable[Entry]) -> list[Entry]:
    """The newest winner of each bucket that has no fresh one, among the operators that this process knows."""
    entries = sorted(entries, key=lambda entry: entry.measured_at)
    here = {name: provenances_here(name) for name in {entry.op for entry in entries}}
    fresh = {(one.family, one.gpu, one.ranges) for one in entries if one.provenance in here[one.op]}
    newest = {}
    for entry in (one for one in entries if here[one.op] and (one.family, one.gpu, one.ranges) not in fresh):
        if (op := registry.get(entry.op)).version == entry.version:  # No sweep could renew another version's.
            exact, ranges = _bucket_today(op, entry.exact, entry.ranges)
            newest[(entry.op, entry.version, entry.arch, exact), entry.gpu, ranges] = entry
    return [entry for place, entry in newest.items() if place not in fresh]


@lru_cache(maxsize=1 << 17)
def _bucket_today(op: Operator, exact: str, ranges: str) -> tuple[str, str]:
    """The bucket that now holds a stored one's sizes, as a later release may draw them otherwise."""
    shape = dict(read_exact(exact)) | {name: high for name, _, high in read_ranges(ranges)}
    try:
        bucket = op.bucket(op.problem(shape))
    except InputError:
        return exact, ranges
    return exact_text(bucket), ranges_text(bucket)

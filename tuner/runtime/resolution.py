"""From a bucket and a device to a choice. The command, the function, dispatch and the service share it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tuner.runtime import shipped
from tuner.runtime.snapshot import Snapshot, serving
from tuner.spec import registry
from tuner.spec.choice import Choice, FrozenConfig, Source
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.entry import Entry
from tuner.spec.errors import InputError, UnknownOperatorError
from tuner.spec.gpus import named
from tuner.spec.keys import Ranges, distance, exact_text, read_exact, read_ranges
from tuner.spec.operator import Operator
from tuner.spec.problem import Bucket, Field, power_of_two_bounds
from tuner.spec.provenance import provenance
from tuner.spec.records import Provenance

NEAR = 1.0
"""A winner stands in for buckets at most this many doublings away. Further off, the cost model answers."""


@dataclass(frozen=True)
class Verdict:
    """What resolution made of one stored winner: its config, or why it was skipped."""

    entry: Entry
    shipped: bool
    config: Config | None
    skipped: str | None = None


def resolve(snapshot: Snapshot, op: Operator, bucket: Bucket, device: Device) -> Choice:
    for verdict in consider(snapshot, op, bucket, device):
        if verdict.config is not None:
            stale = verdict.entry.provenance != provenance(op)
            return _choice(snapshot, verdict, bucket, device, stale)
    return Choice(FrozenConfig(op.ranked(bucket, device)[0]), "heuristic", bucket, None, snapshot.revision)


def consider(snapshot: Snapshot, op: Operator, bucket: Bucket, device: Device) -> Iterator[Verdict]:
    """The winners that could answer, the most fitting first. The user's own precede equal shipped ones."""
    family = op.name, op.version, device.arch, exact_text(bucket)
    own = snapshot.families.get(family, [])
    for entry, is_shipped in _nearest_first(own, shipped.family(family), bucket.ranges, device):
        if entry.source_hash != provenance(op).source_hash and not op.space_tested:
            yield Verdict(entry, is_shipped, None, "the operator's source has changed since it was verified")
        elif (config := op.restore(json.loads(entry.config), bucket, device)) is None:
            yield Verdict(entry, is_shipped, None, "its config is not legal for this bucket and device")
        else:
            yield Verdict(entry, is_shipped, config)


def provenance_here(name: str) -> Provenance | None:
    """What a fresh result of this operator would carry, if this process knows the operator."""
    op = registry.find(name)
    return provenance(op) if op else None


def is_stale(name: str, source_hash: str, toolchain: str) -> bool | None:
    """None for an operator that this process does not know."""
    here = provenance_here(name)
    return None if here is None else Provenance(source_hash, toolchain) != here


def resolve_stored(snapshot: Snapshot, name: str, shape: Mapping[str, object], device: Device) -> Choice:
    """A winner of an operator that this process has not imported. The asker judges legality and staleness.

    The operator's defaults are unknown here, so a field may be left out only if that leaves one reading.
    """
    families = {key: entries for key, entries in snapshot.families.items() if key[0] == name}
    if not families:
        raise UnknownOperatorError(f"unknown operator {name!r:.80}: it is not built in, and has no winners")
    version = max(key[1] for key in families)
    fitting = [
        (entries, sizes)
        for (_, its_version, arch, _), entries in families.items()
        if (its_version, arch) == (version, device.arch) and (sizes := _fit(entries[0], shape)) is not None
    ]
    if len(fitting) > 1:
        first, second = (set(entries[0].key.bucket.exact) for entries, _ in fitting[:2])
        fields = ", ".join(sorted({field for field, _ in first ^ second}))
        raise InputError(f"several winners of {name} fit this shape: give {fields} too")
    for entries, sizes in fitting:
        stored = (read_ranges(entry.ranges) for entry in entries)
        holding = (one for one in stored if all(low <= sizes.get(f, 0) <= high for f, low, high in one))
        ranges = next(holding, tuple((f, *power_of_two_bounds(size)) for f, size in sizes.items()))
        for entry, _ in _nearest_first(entries, [], ranges, device):
            bucket = Bucket(entry.key.bucket.exact, ranges)
            return _choice(snapshot, Verdict(entry, False, json.loads(entry.config)), bucket, device, False)
    raise UnknownOperatorError(f"{name} is not built in, and has no winner near this shape on {device.arch}")


def _fit(entry: Entry, shape: Mapping[str, object]) -> dict[str, int] | None:
    """The shape's sizes, if it has the fields of this entry's family."""
    exact, sized = dict(read_exact(entry.exact)), [name for name, _, _ in read_ranges(entry.ranges)]
    try:
        for name in shape.keys() - sized:
            if (
                Field(name, type(exact[name]), minimum=-(2**63), maximum=2**63).read(shape[name])
                != exact[name]
            ):
                return None
    except (KeyError, InputError):
        return None
    return {name: max(int(Field(name, minimum=0).read(shape.get(name))), 1) for name in sized}


def _nearest_first(
    own: list[Entry], packaged: list[Entry], ranges: Ranges, device: Device
) -> list[tuple[Entry, bool]]:
    """Each near winner, with whether it is one of the packaged."""
    ranked = []
    for is_shipped, family in ((False, own), (True, packaged)):
        for entry in serving(family, device.name):
            theirs = read_ranges(entry.ranges)
            if (apart := distance(theirs, ranges)) <= NEAR:
                foreign = entry.gpu != device.name
                unlike = _sm_gap(entry, device) if foreign else 0
                ranked.append((theirs != ranges, apart, foreign, unlike, is_shipped, theirs, entry))
    return [(entry, is_shipped) for *_, is_shipped, _, entry in sorted(ranked)]


def _sm_gap(entry: Entry, device: Device) -> int:
    try:
        return abs(named(entry.arch, entry.gpu).sm_count - device.sm_count)
    except InputError:
        return device.sm_count


def _choice(snapshot: Snapshot, verdict: Verdict, bucket: Bucket, device: Device, stale: bool) -> Choice:
    origin, config = verdict.entry.key, FrozenConfig(verdict.config or {})
    source: Source = "tuned" if (origin.gpu, origin.bucket) == (device.name, bucket) else "nearest"
    return Choice(
        config, source, bucket, verdict.entry.time_us, snapshot.revision, stale, origin, verdict.shipped
    )

"""From a bucket and a device to a choice. The command, the function, dispatch and the service share it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tuner.runtime import shipped
from tuner.runtime.snapshot import Snapshot, serving
from tuner.spec.choice import Choice, FrozenConfig, Source
from tuner.spec.config import Config, config_key
from tuner.spec.device import Device
from tuner.spec.entry import Entry, Family, TrialEntry
from tuner.spec.errors import AllConfigsWrongError, InputError, UnknownOperatorError
from tuner.spec.gpus import named
from tuner.spec.keys import Ranges, canonical, distance, exact_text, ranges_text, read_exact, read_ranges
from tuner.spec.operator import Operator
from tuner.spec.problem import Bucket, Field, require_fields
from tuner.spec.provenance import is_same_code, provenance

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
            stale = verdict.entry.provenance != provenance(op.implementation(verdict.config))
            return _choice(snapshot, verdict, bucket, device, stale)
    config = heuristic_order(snapshot, op, bucket, device)[0]
    return Choice(FrozenConfig(config), "heuristic", bucket, None, snapshot.revision)


def consider(snapshot: Snapshot, op: Operator, bucket: Bucket, device: Device) -> Iterator[Verdict]:
    """The winners that could answer, the most fitting first. The user's own precede equal shipped ones."""
    family = _family(op, bucket, device)
    own = [*snapshot.families.get(family, []), *_of_one_size(snapshot, op, bucket, family)]
    failures = snapshot.failures.get(family, [])
    for entries, is_shipped in _nearest_first(own, shipped.family(family), bucket.ranges, device):
        if len(entries) > 1:
            entries.sort(key=lambda entry: not _is_of_this_code(op, entry))
        for entry in entries:
            config = op.restore(json.loads(entry.config), bucket, device)
            if config is None:
                yield Verdict(entry, is_shipped, None, "its config is not legal for this bucket and device")
            elif reason := _objection(op, entry, bucket, failures):
                yield Verdict(entry, is_shipped, None, reason)
            else:
                yield Verdict(entry, is_shipped, config)


def heuristic_order(snapshot: Snapshot, op: Operator, bucket: Bucket, device: Device) -> list[Config]:
    """The cost model's order, without the configs that gave a wrong result at any size.

    Those that have crashed in this bucket come last.
    """
    ranked, failures = op.ranked(bucket, device), snapshot.failures.get(_family(op, bucket, device))
    if not failures:
        return ranked
    here = device.name, ranges_text(bucket)
    held = [
        one
        for one in failures
        if (one.is_wrong or (one.gpu, one.ranges) == here) and _is_of_this_code(op, one)
    ]
    wrong, failed = {one.config for one in held if one.is_wrong}, {one.config for one in held}
    if left := [config for config in ranked if config_key(config) not in wrong]:
        return sorted(left, key=lambda config: config_key(config) in failed)
    example = next(one for one in held if one.is_wrong)
    raise AllConfigsWrongError(
        f"every config of {op.name} for {bucket.key} has given a wrong result, such as {example.config} at "
        f"{example.problem}. `tuner show --trials` has the errors: fix the kernel, or sweep this shape"
    )


def _family(op: Operator, bucket: Bucket, device: Device) -> Family:
    return op.name, op.version, device.arch, exact_text(bucket)


def _of_one_size(snapshot: Snapshot, op: Operator, bucket: Bucket, family: Family) -> Iterator[Entry]:
    """The winners stored for one size of a field that the operator has since given ranges, as the range's."""
    exact_fields = {field.name for field in op.fields if not field.bucketed}
    *our_head, our_exact = family
    for name, low, high in bucket.ranges:
        if name not in exact_fields:
            continue
        for (*head, text), entries in snapshot.families.items():
            exact = dict(read_exact(text)) if head == our_head else {}
            if exact.pop(name, 0) in range(low, high + 1) and exact == dict(bucket.exact):
                for entry in entries:
                    ranges = canonical(json.loads(entry.ranges) | {name: [low, high]})
                    yield entry._replace(exact=our_exact, ranges=ranges)


def _is_of_this_code(op: Operator, result: Entry | TrialEntry) -> bool:
    try:
        implementation = op.implementation(json.loads(result.config))
    except InputError:  # Its implementation is gone.
        return False
    return is_same_code(implementation, result.provenance, result.measured_at)


def _objection(op: Operator, entry: Entry, bucket: Bucket, failures: Sequence[TrialEntry]) -> str | None:
    """Why a winner whose config is legal may not serve this bucket."""
    is_own_bucket = entry.ranges == ranges_text(bucket)
    is_own_code = _is_of_this_code(op, entry)
    if not op.implementation(json.loads(entry.config)).space_tested:
        if not is_own_code:
            return "the operator's source has changed since it was verified"
        if not is_own_bucket:
            return "it was verified only in its own bucket, and the operator does not declare space_tested"
    for failure in (one for one in failures if one.config == entry.config):
        # A wrong result at other sizes counts too, unless the winner was verified right here.
        is_near = failure.ranges == entry.ranges or not (is_own_bucket and is_own_code)
        if failure.disproves(entry) or (failure.is_wrong and is_near and _is_of_this_code(op, failure)):
            return (
                f"its config {'gave a wrong result' if failure.is_wrong else 'crashed'} at {failure.problem}"
            )
    return None


def resolve_stored(snapshot: Snapshot, name: str, shape: Mapping[str, object], device: Device) -> Choice:
    """A winner of an operator that this process has not imported. The asker judges legality and staleness.

    The operator's defaults are unknown here, so a field may be left out only if that leaves one reading.
    Nothing says that its space is tested either, so a winner answers only for its own bucket.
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
        failures = snapshot.failures.get(entries[0].family, ())
        sound = [one for one in entries if not any(failure.disproves(one) for failure in failures)]
        for ranges in dict.fromkeys(read_ranges(entry.ranges) for entry in sound):
            if all(low <= sizes.get(field, 0) <= high for field, low, high in ranges):
                (entry, *_), _ = _nearest_first(sound, [], ranges, device)[0]
                verdict = Verdict(entry, shipped=False, config=json.loads(entry.config))
                return _choice(snapshot, verdict, entry.key.bucket, device, stale=False)
    raise UnknownOperatorError(f"{name} is not built in, and has no winner for this shape on {device.arch}")


def _fit(entry: Entry, shape: Mapping[str, object]) -> dict[str, int] | None:
    """The shape's sizes, if it has the fields of this entry's family."""
    exact, sized = dict(read_exact(entry.exact)), [name for name, _, _ in read_ranges(entry.ranges)]
    try:
        for name in shape.keys() - sized:
            field = Field(name, type(exact[name]), minimum=-(2**63), maximum=2**63)
            if field.read(shape[name]) != exact[name]:
                return None
    except (KeyError, InputError):
        return None
    require_fields(entry.op, sized, shape)
    return {name: max(int(Field(name, minimum=0).read(shape[name])), 1) for name in sized}


def _nearest_first(
    own: list[Entry], packaged: list[Entry], ranges: Ranges, device: Device
) -> list[tuple[list[Entry], bool]]:
    """The winners of each near key, the newest first, with whether they are shipped ones.

    Keys are ranked by their sizes first, and then by how like the device their GPU is.
    """
    near: dict[tuple[object, ...], tuple[list[Entry], bool]] = {}
    for is_shipped, family in ((False, own), (True, packaged)):
        for entry in sorted(serving(family, device.name), key=lambda entry: -entry.measured_at):
            theirs = read_ranges(entry.ranges)
            if (apart := distance(theirs, ranges)) <= NEAR:
                foreign = entry.gpu != device.name
                cores, bandwidth = _gaps(entry, device) if foreign else (0, 0.0)
                rank = theirs != ranges, apart, foreign, cores, bandwidth, is_shipped, theirs, entry.gpu
                near.setdefault(rank, ([], is_shipped))[0].append(entry)
    return [near[rank] for rank in sorted(near)]


def _gaps(entry: Entry, device: Device) -> tuple[int, float]:
    """How far the winner's model is from the device: in SMs, and in memory bandwidth where both are known."""
    try:
        other = named(entry.arch, entry.gpu)
    except InputError:
        return device.sm_count, math.inf
    ours, theirs = device.peak_bandwidth, other.peak_bandwidth
    return abs(other.sm_count - device.sm_count), abs(ours - theirs) if ours and theirs else math.inf


def _choice(snapshot: Snapshot, verdict: Verdict, bucket: Bucket, device: Device, stale: bool) -> Choice:
    origin, config = verdict.entry.key, FrozenConfig(verdict.config or {})
    source: Source = "tuned" if (origin.gpu, origin.bucket) == (device.name, bucket) else "nearest"
    return Choice(
        config, source, bucket, verdict.entry.time_us, snapshot.revision, stale, origin, verdict.shipped
    )

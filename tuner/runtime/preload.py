"""Gets kernels ready before the first request."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from tuner.runtime import session
from tuner.runtime.devices import describe
from tuner.runtime.fallback import launches
from tuner.runtime.snapshot import Snapshot
from tuner.spec import registry
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem, parse_shape

Shape = Mapping[str, object] | str
Target = tuple[Operator, Problem]
_asked: list[tuple[Operator | None, list[Target], Device]] = []


def preload(
    op: str | Operator | None = None, shapes: Shape | Iterable[Shape] = (), device: Any = None
) -> int:
    """Read the snapshot, and load or compile what calls will run. Returns how many buckets are ready.

    That is every bucket up to the sizes of `shapes`, or without them up to those of the stored winners.
    `device` is as in PyTorch, by default the current GPU, or else the CPU. A refresh repeats this.
    """
    import torch

    operator = None if op is None else registry.load(op)
    largest = given_targets(operator, shapes)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    asked = operator, largest, describe(torch.device(device))
    ready = _load(*asked)
    if asked not in _asked:
        _asked.append(asked)
    return ready


def reset() -> None:
    _asked.clear()


def _load(op: Operator | None, largest: list[Target], device: Device) -> int:
    active = session.current()
    snapshot = active.snapshot(device.arch, device.name)
    targets = covered(largest or stored_targets(snapshot, op))
    for owner, problem in targets:
        next(launches(active, owner, problem, device, set()))
    return len(targets)


def _follow_refresh() -> None:
    for asked in list(_asked):
        _load(*asked)


session.on_change.append(_follow_refresh)


def given_targets(op: Operator | None, shapes: Shape | Iterable[Shape]) -> list[Target]:
    shapes = [shapes] if isinstance(shapes, str | Mapping) else list(shapes)
    if not shapes:
        return []
    if op is None:
        raise InputError("a shape needs its operator: name one")
    return [(op, op.problem(parse_shape(shape) if isinstance(shape, str) else shape)) for shape in shapes]


def stored_targets(snapshot: Snapshot, only: Operator | None) -> Iterator[Target]:
    """The upper edge of each winner's bucket, for the operators that this process can import."""
    known = {only.name} if only else set(registry.names())
    for entry in snapshot:
        if entry.op in known and (op := only or registry.load(entry.op)).version == entry.version:
            with suppress(InputError):  # Its fields have changed since.
                yield op, op.problem(entry.key.bucket.upper)


def covered(largest: Iterable[Target]) -> list[Target]:
    """One problem of each bucket at or below these sizes: a server meets every smaller batch too."""
    found = {}
    for op, top in largest:
        if (op, op.bucket(top)) in found:
            continue
        names = [field.name for field in op.fields if field.bucketed]
        for sizes in product(*(_sizes(op, name, top[name]) for name in names)):
            with suppress(InputError):  # Below the operator's minimum.
                problem = op.problem({**top, **dict(zip(names, sizes, strict=True))})
                found[op, op.bucket(problem)] = op, problem
    return list(found.values())


def _sizes(op: Operator, field: str, size: int) -> Iterator[int]:
    yield size
    while (size := min(size, op.bounds(field, size)[0]) - 1) > 0:
        yield size

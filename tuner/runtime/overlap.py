"""Makes a launch safe for tensors that the caller gives it to write, which may share memory with others."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from tuner.runtime.tensors import span
from tuner.spec.errors import InputError
from tuner.spec.implementation import Launch
from tuner.spec.signature import Array, Role, Signature

mark_changed = torch._C._increment_version


def pairs_at_risk(arrays: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Each two of the caller's tensors of which the second, at least, is written."""
    written = [array for array in arrays if array.is_written]
    return [*combinations(written, 2), *((a, b) for a in arrays if a.role is Role.READ for b in written)]


def shortcut(launch: Launch, signature: Signature, call: Any) -> tuple[Any, ...] | None:
    """The bare launch, and the `_limits` of each pair at risk. None unless the call's key settles those."""
    pairs = pairs_at_risk(signature.arrays)
    written = [getattr(call, array.name) for array in signature.arrays if array.is_written]
    if not pairs or not _has_fixed_spans(signature) or any(tensor is None for tensor in written):
        return None
    return launch, *(limit for a, b in pairs for limit in _limits(signature, call, a, b))


def guarded(launch: Launch, signature: Signature, call: Any) -> Launch:
    """The launch for calls like this one. An input that a result would overwrite is copied first."""
    given = [array for array in signature.arrays if getattr(call, array.name) is not None]
    if not (names := [array.name for array in given if array.is_written]):
        return launch
    pairs = pairs_at_risk(given)
    clashes = [(a.name, b.name, _sure_overlap(signature, call, a, b)) for a, b in pairs if a.is_written]
    hazards = [(a.name, b.name, _overlap(signature, call, a, b)) for a, b in pairs if not a.is_written]

    def safe(record: Any) -> Any:
        for one, other, meet in clashes:
            if meet(getattr(record, one), getattr(record, other)):
                raise InputError(f"{signature.name} writes {one} and {other} to the same memory: clone one")
        for read, target, meet in hazards:
            if meet(tensor := getattr(record, read), getattr(record, target)):
                record = record._replace(**{read: _copy(tensor)})
        mark_changed([getattr(record, name) for name in names])
        return launch(record)

    return safe


def _has_fixed_spans(signature: Signature) -> bool:
    return not (signature.batch or any(array.any_strides for array in signature.arrays))


def _limits(signature: Signature, call: Any, a: Array, b: Array) -> tuple[int, int, int | None]:
    """`low`, `high` and `same`, as distances in bytes from the start of `a` to that of `b`.

    The spans meet at any distance between `low` and `high`. At `same`, that does no harm.
    """
    x, y = getattr(call, a.name), getattr(call, b.name)
    if x is None:
        return 0, 0, None
    alike = (a.shape, x.shape, x.stride(), x.itemsize) == (b.shape, y.shape, y.stride(), y.itemsize)
    return -span(y), span(x), 0 if signature.in_place and alike and not a.is_written else None


def _overlap(signature: Signature, call: Any, a: Array, b: Array) -> Callable[..., bool]:
    """A test of whether two such tensors' spans meet, other than as `in_place` allows."""
    low, high, same = _limits(signature, call, a, b)
    if _has_fixed_spans(signature):
        return lambda x, y: low < (gap := y.data_ptr() - x.data_ptr()) < high and gap != same
    return lambda x, y: (gap := y.data_ptr() - x.data_ptr()) != same and abs(gap) < span(y if gap < 0 else x)


def _sure_overlap(signature: Signature, call: Any, a: Array, b: Array) -> Callable[..., bool]:
    """Slices of one buffer may interleave without touching, so for those only equal starts count."""
    x, y = getattr(call, a.name), getattr(call, b.name)
    if x.is_contiguous() and y.is_contiguous():
        return _overlap(signature, call, a, b)
    return lambda x, y: x.data_ptr() == y.data_ptr() and x.numel() > 0


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment, which the launch was chosen for."""
    if not tensor.numel():
        return tensor
    skip, length = tensor.data_ptr() % 16 // tensor.itemsize, span(tensor) // tensor.itemsize
    room = tensor.new_empty(skip + length)[skip:]
    return room.copy_(tensor.as_strided((length,), (1,))).as_strided(tensor.shape, tensor.stride())

"""Writes out a signature's eager path as Python source, so that names and loops cost nothing per call."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from textwrap import indent
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from tuner.runtime.checks import picked_array
from tuner.runtime.dispatch import MAX_SIGNATURES
from tuner.runtime.overlap import mark_changed, pairs_at_risk
from tuner.runtime.tensors import PLAIN_TYPES, likeness
from tuner.spec.config import Config, config_key
from tuner.spec.implementation import Launch
from tuner.spec.signature import Array, Role, Signature


class Plan(NamedTuple):
    """What all calls with one key do."""

    launch: Launch
    allocators: Any = None
    """An allocator, or None, for each tensor that can be a result. With a batch, a function of its size.

    Without them, the launch takes the whole call, and makes and returns the results by itself.
    """
    results: Callable[[Any], Any] | None = None
    """Picks what the caller gets from the launch's record, if anything."""
    shortcut: tuple[Any, ...] | None = None
    """From `overlap.shortcut`."""


class PlanCache:
    """A function's plans, by key.

    Reading the tensors for a key costs more than all the rest of the Python. So a call that recurs is found
    by its outline, which says little of the required tensors, and those are then tested all at once.
    """

    def __init__(self) -> None:
        self.plans: dict[Hashable, tuple[Any, ...]] = {}
        self.recurring: dict[Hashable, tuple[Callable[..., bool], tuple[Any, ...]]] = {}

    def keep(self, key: Hashable, plan: Plan) -> None:
        if len(self.plans) >= MAX_SIGNATURES:
            self.clear()
        self.plans[key] = tuple(plan)  # Python unpacks a plain tuple much faster than a named one.

    def note_recurrence(self, outline: Hashable, plan: tuple[Any, ...], *required: torch.Tensor) -> None:
        if len(self.recurring) >= MAX_SIGNATURES:
            self.recurring.clear()
        self.recurring[outline] = likeness(required), plan

    def clear(self) -> None:
        self.plans.clear()
        self.recurring.clear()


# The source reads these as globals, since every cell of a closure is copied at each call.
_new, _plain, _Tensor = tuple.__new__, PLAIN_TYPES, torch.Tensor
_grad, _forward, _mark = torch.is_grad_enabled, forward_ad, mark_changed
_SOURCE = """
def make(_find, _recall, _remember, _plan, _trace, _Call, _Record, _text, _compiling):
    def {name}({parameters}, plans=None):
        if config is not None:
            config = _text(config)
        if _compiling():
            return _trace(_Call({call}))
        try:{find}
        except (AttributeError, LookupError, RuntimeError, TypeError):
            _key = _found = None  # An argument is no plain tensor of the right rank, or is unhashable.
        if _found is None:
            _found = _plan(_key, _new(_Call, ({call}))){keep}
        _launch, _allocators, _results, _shortcut = _found
        if _allocators is None:
            return _launch(_new(_Call, ({call}))){guard}
        [{makers}] = _allocators{for_size}
        {allocations}
        _record = _new(_Record, ({record},))
        _launch(_record)
        return {result}
    return {name}
"""
_FIND = """
_recording = _grad()
_key = ({size}, {outline}, {common})
if (_known := _recall(_key)) is not None and _known[0]({required}):
    _found = _known[1]
else:
    _outline, _key = _key, ({bucket}, {details}, *_key[2:])
    if (_found := _find(_key)) is not None and _known is None:
        _remember(_outline, _found, {required})"""
_FIND_BY_BUCKET = """
_size = {size}
_bucket = (_size - 1).bit_length() if _size else None
_key = None
if not plans or (_found := plans.get(({name!r}, _bucket))) is None:{find}"""
_KEEP = """
        if plans is not None and _key is not None:
            plans[{name!r}, _bucket] = _found"""
_GUARD = """
        if _shortcut is not None:
            _unguarded, {limits} = _shortcut
            if not ({overlap}):
                _launch = _unguarded
                _mark(({written},))"""


def specialise(
    signature: Signature,
    cache: PlanCache,
    plan: Callable[[Any, Any], Plan],
    trace: Callable[[Any], Any],
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A function of the signature's inputs and of any `out`, and the same as the body of a torch op.

    It looks its key up in `cache`, and on a miss calls `plan(key, call)`. Calls with equal keys are equally
    valid and in one bucket. The key is None where none can be made. While `torch.compile` traces, the
    function only calls `trace(call)`. The op's body never does, and takes its config as JSON.

    A caller whose own key already settles everything but the batch's size passes a dict as `plans`, and
    is spared the key from then on.
    """
    given = [array for array in signature.arrays if array.role is not Role.RETURNED]
    parameters = dict.fromkeys([*signature.inputs, *(array.name for array in given)])
    results = [array.name for array in signature.arrays if array.is_result]
    is_only = len(results) == 1 and signature.by_name[results[0]].when is None
    record = signature.record or signature.call
    source = _SOURCE.format(
        name=signature.name,
        parameters=", ".join(f"{name}={signature.call._field_defaults[name]!r}" for name in parameters),
        call=", ".join(name if name in parameters else "None" for name in signature.call._fields),
        find=indent(_find_of(signature, given), 12 * " "),
        keep=_KEEP.format(name=signature.name) if signature.batch else "",
        guard=_guard_of(signature),
        for_size="(_size)" if signature.batch else "",
        result=results[0] if is_only else "_results and _results(_record)",
        makers=", ".join(f"_make_{name}" for name in results),
        allocations="; ".join(
            f"{name} = _make_{name}() if _make_{name} else {name if name in parameters else None}"
            for name in results
        ),
        record=", ".join(name if name in signature.call._fields else "None" for name in record._fields),
    )
    scope: dict[str, Any] = {}
    exec(compile(source, f"<tuner.{signature.name}>", "exec"), globals(), scope)
    make = partial(
        scope["make"],
        _find=cache.plans.get,
        _recall=cache.recurring.get,
        _remember=cache.note_recurrence,
        _plan=plan,
        _trace=trace,
        _Call=signature.call,
        _Record=record,
    )
    function = make(_text=_config_text, _compiling=torch.compiler.is_compiling)
    return function, make(_text=str, _compiling=bool)  # `bool()` is the quickest call that gives False.


@torch.compiler.assume_constant_result
def _config_text(config: Config) -> str:
    """A forced config in a form that an op takes, and that `torch.compile` need not trace."""
    return config_key(config)


def _find_of(signature: Signature, given: list[Array]) -> str:
    """The outline and the key share all but their first two items: the size, and the required tensors."""
    required = [array for array in given if not (array.optional or array.listed)]
    common = ["config", "_forward._current_level", "_recording", *map(_address_of, required)]
    common += [_whole_key_of(signature, array) for array in given if array not in required]
    common += [one.name for one in signature.options if one.keyed]
    find = _FIND.format(
        size="_size" if signature.batch else "0",
        bucket="_bucket" if signature.batch else "0",
        outline=f"{required[0].name}.shape",
        details=f"({', '.join(_key_of(signature, array) for array in required)})",
        required=", ".join(array.name for array in required),
        common=", ".join(common),
    )
    if not signature.batch:
        return find
    return _FIND_BY_BUCKET.format(name=signature.name, size=_size_of(signature), find=indent(find, 4 * " "))


def _size_of(signature: Signature) -> str:
    """An expression for the size of the batch."""
    first = next(array for array in signature.arrays if array.shape[0] == signature.batch)
    rows = (
        first.name
        if first.through is None
        else f"({first.name} if {first.through} is None else {first.through})"
    )
    return f"{rows}.shape[0]"


def _guard_of(signature: Signature) -> str:
    """Spares the usual call, whose tensors lie apart, the guarded launch. The key has read the addresses."""
    if signature.batch or not (pairs := pairs_at_risk(signature.arrays)):
        return ""
    tests = [
        f"{f'{a.name} is not None and ' * a.optional}"
        f"_low{at} < (_gap := _at_{b.name} - _at_{a.name}) < _high{at} and _gap != _same{at}"
        for at, (a, b) in enumerate(pairs)
    ]
    return _GUARD.format(
        limits=", ".join(f"_low{at}, _high{at}, _same{at}" for at in range(len(pairs))),
        overlap=" or ".join(tests),
        written=", ".join(array.name for array in signature.arrays if array.is_written),
    )


def _whole_key_of(signature: Signature, array: Array) -> str:
    """The items of the key for an optional or listed tensor, which the test of a recurring call omits."""
    if array.listed:
        each = _whole_key_of(signature, replace(array, name="_one", listed=False))
        return f"type({array.name}), tuple([({each}) for _one in {array.name}])"
    key = f"{_address_of(array)}, {_key_of(signature, array)}"
    return f"None if {array.name} is None else ({key})" if array.optional else key


def _address_of(array: Array) -> str:
    """A wrapper raises `KeyError`. A tensor without memory has the address 0, which must not look aligned."""
    name = array.name
    alignment = f"_at_{name} & 15 if (_at_{name} := {name}.data_ptr()) else None"
    address = f"not {name}.data_ptr()" if array.any_strides else alignment
    return f"type({name}) is _Tensor or _plain[type({name})], {address}"


def _key_of(signature: Signature, array: Array) -> str:
    """The items of the key for one tensor, but for its address and the size of the batch."""
    name, picked = array.name, picked_array(signature) or array
    parts = []
    if array.through or array.shape[:1] == (signature.batch,):
        rows = "== _size" if not array.through else "> 0" if array is picked else f"== {picked.name}.shape[0]"
        parts += [f"(_shape := {name}.shape)[0] {rows}", "len(_shape)"]
        parts += [f"_shape[{dim}]" for dim in range(1, len(array.shape))]
    else:
        parts.append(f"{name}.shape")
    parts += [f"{name}.dtype", f"{name}.get_device()"]
    if not all(one.startswith("int") for one in array.formats):
        parts += [f"_recording and {name}.requires_grad", f"{name}.is_neg()"]
    return ", ".join(parts + [f"{name}.stride()"] * (not array.any_strides))

"""From a signature to a function: its checks, dispatch key, torch op, fake function and autograd hook.

`prepare` runs once for each key, and reads the call as a problem. Sizes of the batch that share a bucket
share a key. A launch takes one named record of the arguments. A tensor subclass never reaches a kernel: it
goes through the torch op, where it can unwrap itself.
"""

import json
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tuner.runtime.checks import check
from tuner.runtime.dispatch import Dispatcher
from tuner.runtime.gradients import Gradient, Recorder
from tuner.runtime.hot_path import Plan, PlanCache, specialise
from tuner.runtime.lists import members
from tuner.runtime.overlap import guarded, shortcut
from tuner.runtime.tensors import allocator, is_plain, unreachable
from tuner.runtime.torch_ops import define, no_backward
from tuner.spec.dtypes import torch_dtype
from tuner.spec.errors import InputError, TunerError
from tuner.spec.implementation import Launch
from tuner.spec.operator import Operator
from tuner.spec.signature import Array, Facts, Role, Signature, formats_of, shape_of

_thread = threading.local()
_dispatcher = cache(Dispatcher)


def dispatched(
    op: Operator, shape: Mapping[str, object], device: torch.device, config: str | None, memo: Any = None
) -> Launch:
    """Whichever launch the shape's bucket has when it is called, as a refresh may change that.

    A `memo` is passed after the record, for the launch to note what all these calls share.
    """
    dispatcher, key = _dispatcher(op), f"{op.bucket(op.problem(shape)).key} {device} {config}"
    find, forced = dispatcher.launches.get, None if config is None else json.loads(config)

    def launch(record: Any) -> Any:
        try:
            chosen = find(key) or dispatcher.plan(key, shape, device, forced)
            return chosen(record) if memo is None else chosen(record, memo)
        except Exception as error:
            return dispatcher.recover(key, error, *([record] if memo is None else [record, memo]))

    return launch


class Function:
    """An operator's callable, as `run`.

    `run` takes the signature's arguments and `config`, and returns None, its one result or all of them.
    `body` is the same for a caller that is never traced, and takes the config as JSON.

    `prepare(call, facts)` gives the launch for a checked call, and for all others with its key. That launch
    takes one record, with room made for the results. Where it is `composed` of other functions, it takes the
    call instead, and returns the results. `screen(call)` may refuse a call in better words than the checks.
    """

    def __init__(
        self,
        signature: Signature,
        prepare: Callable[[Any, Facts], Launch],
        *,
        screen: Callable[[Any], None] = lambda call: None,
        gradient: Gradient | None = None,
        composed: bool = False,
    ) -> None:
        self.signature, self._prepare, self._screen, self._composed = signature, prepare, screen, composed
        self._known = PlanCache()
        self.run, self.body = specialise(signature, self._known, self._plan, self._trace)
        self._tensors = tuple(array.name for array in signature.arrays if array.role is not Role.RETURNED)
        self._lists = tuple(array.name for array in signature.arrays if array.listed)
        self._inputs, results = signature.inputs, [array for array in signature.arrays if array.is_result]
        self.parameters = (*self._inputs, *self._tensors)
        self._out = next((array.name for array in results if array.role is Role.WRITTEN), None)
        self._as_list = len(results) > 1
        schema, body = _schema(signature, len(results)), self._listed if self._as_list else self.body
        self.op = define(signature.name + schema, body, self._fake)
        # Training has an op of its own, as an op's autograd wrapper costs more than the rest of a call.
        self._recorder = None
        if gradient:
            training = define(f"{signature.name}_forward{schema}", body, self._fake)
            self._recorder = Recorder(signature, gradient, self.body, training)

    def check(self, call: Any) -> Facts:
        self._screen(call)
        return check(self.signature, call)

    def op_arguments(self, **given: Any) -> tuple[Any, ...]:
        """These arguments, and the defaults of the others, in the order that `op` takes them."""
        return attrgetter(*self._inputs)(self.signature.call(**given))

    def _plan(self, key: Hashable, call: Any) -> Plan:
        """Check a call whose key is new, and say what serves it: autograd, the torch op or a launch."""
        given = self._given(call)
        if not all(isinstance(value, Tensor) for _, value in given):
            self.check(call)
        if forward_ad._current_level >= 0:
            if any(forward_ad.unpack_dual(tensor).tangent is not None for _, tensor in given):
                raise NotImplementedError(f"{self.signature.name} has no forward-mode derivative")
            key = None  # The key does not show a tangent.
        if self._needs_gradient(call):
            self.check(call)
            plan = Plan(self._recorder_for(call).plan(call))
        elif wrapped := [name for name, tensor in given if not is_plain(tensor)]:
            return Plan(partial(self._through_op, wrapped[0]))
        else:
            plan = self._plan_launch(call, self.check(call))
        if key is not None:
            self._known.keep(key, plan)
        return plan

    def _plan_launch(self, call: Any, facts: Facts) -> Plan:
        signature, launch = self.signature, self._prepare(call, facts)
        if self._composed:
            return Plan(launch)
        results, device = signature.results(facts), getattr(call, self._tensors[0]).device
        made = {array.name for array in results if getattr(call, array.name) is None}
        slots = [array if array.name in made else None for array in signature.arrays if array.is_result]

        @lru_cache(maxsize=1024)
        def allocators(size: int) -> tuple[Any, ...]:
            sized = signature.resized(facts, size)
            return tuple(array and allocator(*_form(array, sized), device) for array in slots)

        pick = attrgetter(*(array.name for array in results)) if results else None
        room = allocators if signature.batch else allocators(0)
        return Plan(guarded(launch, signature, call), room, pick, shortcut(launch, signature, call))

    def _given(self, call: Any) -> list[tuple[str, Any]]:
        """Each of the caller's tensors, under the name of its argument."""
        found = []
        for name in self._tensors:
            if (value := getattr(call, name)) is not None:
                found += [(name, one) for one in (members(value) if name in self._lists else [value])]
        return found

    def _needs_gradient(self, call: Any) -> bool:
        if torch.is_grad_enabled():
            for _, tensor in self._given(call):
                if isinstance(tensor, Tensor) and tensor.requires_grad:
                    return True
        return False

    def _recorder_for(self, call: Any) -> Recorder:
        if self._recorder is None:
            raise no_backward(self.signature.shown_as or self.signature.name)
        if self._out and getattr(call, self._out) is not None:
            raise InputError("out= cannot carry a gradient, but an argument requires one: leave it out")
        return self._recorder

    def _trace(self, call: Any) -> Any:
        """The call as its torch op, which is what `torch.compile` records."""
        if self._needs_gradient(call):
            return self._recorder_for(call).trace(call)
        results = self.op(*[getattr(call, name) for name in self._inputs])
        first, *rest = results if self._as_list else [results]
        if self._out and (out := getattr(call, self._out)) is not None:
            if (out.shape, out.dtype, out.device) != (first.shape, first.dtype, first.device):
                self.check(call)
            first = out.copy_(first)
        return (first, *rest) if rest else first

    def _through_op(self, name: str, call: Any) -> Any:
        """PyTorch's dispatcher lets a subclass unwrap itself, and works out a lazily negated view."""
        tensor = next((one for one in members(getattr(call, name)) if not is_plain(one)), call[0])
        cause = None
        # PyTorch fails to write back to a negated view, but only after the op has changed the others.
        changed = [getattr(call, one.name) for one in self.signature.arrays if one.role is Role.BOTH]
        if not (getattr(_thread, "unwrapping", False) or any(map(Tensor.is_neg, changed))):
            _thread.unwrapping = True
            try:
                return self._trace(call)
            except TunerError:
                raise
            except Exception as error:
                cause = error
            finally:
                _thread.unwrapping = False
        self.check(call)
        shown_as = self.signature.by_name[name].shown_as or name
        raise unreachable(self.signature.name, shown_as, tensor) from cause

    def _listed(self, *values: Any) -> list[Tensor]:
        results = self.body(*values)
        return list(results) if isinstance(results, tuple) else [results]

    def _fake(self, *values: Any) -> Any:
        call = self.signature.call(**dict(zip(self._inputs, values, strict=True)))
        facts, first = self.check(call), getattr(call, self._tensors[0])
        forms = [_form(array, facts) for array in self.signature.results(facts)]
        results = [first.new_empty(shape, dtype=dtype) for shape, dtype in forms]
        return results if self._as_list else next(iter(results), None)


def _form(array: Array, facts: Facts) -> tuple[tuple[int, ...], torch.dtype]:
    return shape_of(array, facts), torch_dtype(formats_of(array, facts)[0])


def _schema(signature: Signature, results: int) -> str:
    """The op returns an optional `out`, as one that both changes and returns tensors cannot be compiled."""
    types = {option.name: option.schema for option in signature.options} | {"config": "str?"}
    for index, array in enumerate(signature.arrays):
        changed = "" if array.role is Role.READ else f"(a{index}!)"
        types[array.name] = f"Tensor{changed}{'[]' * array.listed}{'?' * array.optional}"
    returned = ("()", "Tensor", "Tensor[]")[min(results, 2)]
    return f"({', '.join(f'{types[name]} {name}' for name in signature.inputs)}) -> {returned}"

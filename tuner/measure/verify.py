"""Checks that a call computes its case's reference, and touches nothing else."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tuner.measure import elements, memory
from tuner.measure.clock import Replay, synchronize
from tuner.measure.compare import Expected, Pieces
from tuner.measure.failures import StrayWriteError, WrongResultError
from tuner.measure.nested import LEAF, align, children, leaves, structure, tensors_in
from tuner.spec.errors import InputError
from tuner.spec.operator import Case, Operator
from tuner.spec.problem import Problem

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)


class Verifier:
    """A case with its reference, which is computed once and serves any number of candidates.

    Tensors are known by their paths, such as `out` or `state.keys[0]`. Within an output that is a container,
    a tensor for which the reference has no value is a read-only input.
    """

    def __init__(self, op: Operator, problem: Problem, case: Case) -> None:
        self.case, self._decode = case, op.decode
        self._arguments = tensors_in(case.args)
        self._addresses = set(memory.buffer_sizes(self._arguments.values()))
        self._patterns: dict[str, Any] = {}
        """The structure of each result. The paths of its leaves are the keys of `_expected`."""
        self._expected: dict[str, Expected] = {}
        for name, value in op.reference(problem, case.args).items():
            self._patterns[name] = structure(value)
            for path, leaf in leaves(value, name):
                if leaf is not None:
                    self._expected[path] = Expected(self._own(leaf, path), op.tolerance(problem, name))
        if not self._expected or not set(case.outputs) <= set(self._patterns):
            raise InputError(
                f"the reference of {op.name} gives {list(self._patterns)}: it must give a value for each "
                f"output of the case, {list(case.outputs)}, and for each result that the launch returns"
            )
        tensors = [*self._arguments.values(), *self._references()]
        self._device = next((one.device for one in tensors if not one.is_cpu), torch.device("cpu"))
        self._outputs = [
            one for name in case.outputs if name not in case.in_place for one in self._written(name)
        ]
        self._in_place = [(one, one.clone()) for name in case.in_place for one in self._written(name)]
        self._reset()
        self._layouts = _layouts(self._arguments)
        parts = [(path, part) for path, one in self._arguments.items() for part in memory.dense_parts(one)]
        buffers = {memory.address(part): (path, memory.buffer_of(part)) for path, part in parts}
        self._buffers = [(path, buffer, memory.fingerprint(buffer)) for path, buffer in buffers.values()]

    @cached_property
    def buffer_sizes(self) -> dict[int, int]:
        """The size of each buffer that this keeps alive on the device, by its address."""
        held = [*self._arguments.values(), *self._references(), *(first for _, first in self._in_place)]
        return memory.buffer_sizes(one for one in held if one.device == self._device)

    def offload(self) -> None:
        """Keep the reference, and the first values of what changes in place, in the host's memory."""
        self._in_place = [(tensor, first.cpu()) for tensor, first in self._in_place]
        for expected in self._expected.values():
            if isinstance(expected.value, Tensor):
                expected.value = expected.value.cpu()
        vars(self).pop("buffer_sizes", None)

    def check(self, call: Callable[[], Any], *, returns: bool = False, repeats: int = 1) -> None:
        """Run `call` on poisoned outputs, and raise `WrongResultError` unless it is right every time.

        Results that are not among the case's outputs are taken from what the call returns: by name, or else
        in the reference's order. With `returns`, as for a peer that allocates its own outputs, only what the
        call returns is judged.
        """
        self.check_results(call, returns=returns, repeats=repeats)
        self.check_untouched()

    def check_results(self, call: Callable[[], Any], *, returns: bool = False, repeats: int = 1) -> None:
        """`check`, for a caller who has more runs to make and calls `check_untouched` after the last."""
        try:
            for run in range(repeats):
                dtypes = self._check_once(call, returns, poison=run % 2)
            # Without NaN, the poison may happen to be the right value of an element that was never written.
            if repeats == 1 and not all(map(elements.has_nan, dtypes)):
                self.check_untouched()  # A second run could undo what the first did to an input.
                self._check_once(call, returns, poison=1)
        except WrongResultError:
            self.check_untouched()
            raise

    def check_untouched(self) -> None:
        """Raise `StrayWriteError` if any call so far changed an input, a guard band or a gap in an output."""
        layouts = _layouts(tensors_in(self.case.args))
        if moved := [path for path in self._layouts if layouts.get(path) != self._layouts[path]]:
            raise StrayWriteError(f"replaced, removed or reshaped its argument {moved[0]}")
        self._reset()
        written = memory.buffer_sizes([*self._outputs, *(tensor for tensor, _ in self._in_place)])
        for path, buffer, checksum in self._buffers:
            if not torch.equal(memory.fingerprint(buffer), checksum):
                if memory.address(buffer) in written:
                    raise StrayWriteError(f"wrote outside its output {path}")
                raise StrayWriteError(f"changed its read-only input {path}, or the memory around it")

    def restore(self) -> None:
        """Give the arguments that are changed in place their first values again."""
        for tensor, first in self._in_place:
            tensor.copy_(first)

    def _reset(self, poison: int = 0) -> None:
        for tensor in self._outputs:
            elements.poison(tensor, poison)
        self.restore()

    def _check_once(self, call: Callable[[], Any], returns: bool, poison: int) -> set[torch.dtype]:
        """Run the call and judge its results. Gives the types of the tensors that it had to fill."""
        written = () if returns else self.case.outputs
        names = [name for name in self._patterns if name not in written]
        self._reset(poison)
        if isinstance(call, Replay) and names:  # A graph returns the same tensors every time.
            for tensor in self._returned(call.result, names, first_suffices=returns).values():
                if isinstance(tensor, Tensor) and not self._is_argument(tensor):
                    elements.poison(tensor, poison)
        with PoisonedAllocations(poison) if names and not returns else nullcontext():
            result = call()
        synchronize(self._device)
        found = self._returned(result, names, first_suffices=returns) if names else {}
        for name in written:
            if (parts := align(self._patterns[name], self._decode(name, self.case.args), name)) is None:
                raise WrongResultError(f"{name} does not have the structure of its reference")
            found |= parts
        actual = {path: _as_tensor(value) for path, value in found.items()}
        for path, tensor in actual.items():
            if tensor is None:
                raise WrongResultError(f"returned no tensor for {path}")
            if mismatch := self._expected[path].mismatch(tensor):
                raise WrongResultError(f"{path} {mismatch}")
        return {one.dtype for one in (*actual.values(), *self._outputs) if one is not None}

    def _returned(self, result: Any, names: list[str], first_suffices: bool) -> dict[str, Any]:
        """The parts of what a call returned, by path. With `first_suffices`, later results may be missing."""
        items = children(result)
        by_name = items is not None and names[0] in items
        if items is None or not by_name:
            items = dict(zip(names, [result] if items is None else items.values(), strict=False))
        wanted = [
            name for name in names if not first_suffices or name == names[0] or tensors_in(items.get(name))
        ]
        patterns = {name: self._patterns[name] for name in wanted}
        found = align(patterns, items)
        if found is None and len(wanted) == 1:  # The only result may itself be a container.
            found = align(patterns[names[0]], result, names[0])
        if found is None and not by_name:  # The same tensors may be nested in another way.
            paths, flat = [path for path, leaf in leaves(patterns, "") if leaf is LEAF], tensors_in(result)
            found = dict(zip(paths, flat.values(), strict=True)) if len(flat) == len(paths) else None
        if found is None:
            missing = next(name for name in wanted if align(patterns[name], items.get(name)) is None)
            raise WrongResultError(f"returned no tensor for {missing}, or not in the reference's structure")
        return found

    def _written(self, name: str) -> list[Tensor]:
        """The tensors of an output that the launch writes. That is all of them if they need decoding."""
        argument = self.case.args[name]
        parts = align(self._patterns.get(name, LEAF), argument, name)
        tensors = tensors_in(argument if parts is None else list(parts.values())).values()
        return [part.detach() for tensor in tensors for part in memory.dense_parts(tensor)]

    def _own(self, value: Any, path: str) -> Tensor | Pieces:
        """A part of the reference, in a form that no launch can change."""
        if callable(value):  # Pieces that were computed after a launch would see what it changed in place.
            is_held = self.case.in_place and not getattr(value, "reads_results", False)
            return torch.cat(list(value())) if is_held else value
        if isinstance(value, float):
            return torch.tensor(value, dtype=torch.float64)
        if (tensor := _as_tensor(value)) is None:
            raise InputError(f"the reference gives a {type(value).__name__} for {path}: give a tensor")
        return tensor.clone() if self._is_argument(tensor) else tensor

    def _references(self) -> list[Tensor]:
        return [one.value for one in self._expected.values() if isinstance(one.value, Tensor)]

    def _is_argument(self, tensor: Tensor) -> bool:
        return not self._addresses.isdisjoint(memory.buffer_sizes([tensor]))


class PoisonedAllocations(TorchFunctionMode):
    """An allocator hands out freed memory, which may still hold an earlier candidate's right answer."""

    def __init__(self, poison: int = 0) -> None:
        super().__init__()
        self._poison = poison

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATORS:
            elements.poison(result, self._poison)
        return result


def _as_tensor(value: Any) -> Tensor | None:
    """A dense tensor of the value, if it is a tensor or a number."""
    if not isinstance(value, Tensor):
        return torch.tensor(value) if isinstance(value, Number) else None
    if value.is_nested:
        return value.to_padded_tensor(0)
    if value.is_quantized:
        return value.dequantize()
    if value.layout != torch.strided:
        return value.to_dense()
    return value if elements.is_inexact(value.dtype) else elements.values(value)


def _layouts(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    return {
        path: [(part.data_ptr(), part.shape, part.stride()) for part in memory.dense_parts(tensor)]
        for path, tensor in tensors.items()
    }

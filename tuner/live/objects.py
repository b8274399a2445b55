"""What a function's trials may change beside memory: random numbers, tensors' attributes, and containers."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuner.live.arguments import walk
from tuner.live.reach import Rewind
from tuner.live.signals import ignoring_errors
from tuner.measure.nested import holds_objects

_CONTAINERS = (dict, list, set, deque, bytearray)
_Contents = dict[int, list[Any]]
"""The items of containers, by each container's id."""


class SavedObjects:
    """The objects that the arguments lead to, as they were before the first run.

    A run that is checked, and the program's own call, find them all as they were. A timed run keeps what
    an earlier one has done only once, such as filling a dict with compiled kernels, or it would time that.
    """

    def __init__(self, arguments: Mapping[str, Any], where: torch.device, rewinds: Iterable[Rewind]) -> None:
        objects = [value for _, value in walk(arguments)]
        generators = [random, np.random, torch.default_generator, *objects]
        if where.type == "cuda":
            generators.append(torch.cuda.default_generators[where.index])
        self._rewinds = [*rewinds, *filter(None, map(_rewinder, generators))]
        tensors = [one for one in objects if type(one) in (Tensor, torch.nn.Parameter)]
        self._tensors = [(one, one.data) for one in tensors]
        self._gradients = [(one, one.grad) for one in tensors if one.is_leaf]
        held = (
            one if isinstance(one, _CONTAINERS) or holds_objects(one) else _attributes(one) for one in objects
        )
        self._containers = {id(one): one for one in held if one is not None}
        self._saved = self._contents(self._containers)
        self._is_rehearsed = False
        self._written: _Contents = {}
        """The saved items of the containers that a run changes."""
        self._always_written: _Contents = {}
        """Those of the containers that the next run changes again."""

    @property
    def has_work_done_once(self) -> bool:
        return len(self._written) > len(self._always_written)

    def rehearse(self, run: Callable[[], object]) -> None:
        """Find out which containers a run changes, unless one that worked has shown it already."""
        if self._is_rehearsed:
            return
        self._put_back(self._written)  # A config that fails may have got that far.
        self._written = {}
        self._is_rehearsed = _works(run)
        if not (changed := self._changed(self._saved)):
            return
        after_first = self._contents(changed)
        self._put_back(changed)
        _works(run)
        # Another thread's change shows by not coming back in the rerun.
        written = self._changed(changed)
        self._put_back({key: items for key, items in after_first.items() if key not in written})
        if self._is_rehearsed:
            after_second = self._contents(written)
            repeated = self._changed(after_second) if _works(run) else written
            self._always_written = {key: written[key] for key in repeated}
        self._written = written
        self._put_back(written)

    def restore(self) -> None:
        """Call this before each run."""
        for rewind in self._rewinds:
            rewind()
        for tensor, saved in self._tensors:
            if tensor.layout == torch.strided and _geometry(tensor) != _geometry(saved):
                tensor.data = saved
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient
        self._put_back(self._always_written)

    def restore_all(self) -> None:
        """Call this before a run that is checked, and after the last."""
        self.restore()
        self._put_back(self._written)

    def _contents(self, keys: Iterable[int]) -> _Contents:
        return {key: _items(self._containers[key]) for key in keys}

    def _changed(self, earlier: _Contents) -> _Contents:
        """The part of `earlier` that no longer holds."""
        now = self._contents(earlier)
        return {
            key: was
            for key, was in earlier.items()
            if len(was) != len(now[key]) or not all(map(is_, was, now[key]))
        }

    def _put_back(self, contents: _Contents) -> None:
        for key, items in contents.items():
            _refill(self._containers[key], items)


def _works(run: Callable[[], object]) -> bool:
    with ignoring_errors():  # The config's trial meets the same error, and stores it.
        run()
        return True
    return False


def _rewinder(generator: Any) -> Rewind | None:
    """What takes a source of random numbers back to its present state. None for anything else."""
    if generator is np.random or isinstance(generator, torch.Generator | np.random.RandomState):
        state: Any = generator.get_state()
        return partial(generator.set_state, state)
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if generator is random or type(generator) is random.Random:
        return partial(generator.setstate, generator.getstate())
    return None


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _attributes(value: Any) -> dict[str, Any] | None:
    attributes = getattr(value, "__dict__", None)
    return attributes if type(attributes) is dict and not isinstance(value, ModuleType) else None


def _items(container: Any) -> list[Any]:
    """A dict gives its keys, and then its values."""
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list(container.flat if holds_objects(container) else container)


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):  # It is never empty meanwhile, as other threads may read it.
        saved = dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            container[key] = value
    elif holds_objects(container):
        for index, item in zip(np.ndindex(container.shape), items, strict=True):
            container[index] = item
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)

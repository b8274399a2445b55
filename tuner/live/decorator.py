"""`@tuner.autotune`: tunes any function on the arguments of its own calls."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import is_dataclass
from functools import cached_property, partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tuner.live import cute, known
from tuner.live.arguments import dtypes_of, gradients_of, is_real, tensors_of
from tuner.live.call import Call, LiveOperator
from tuner.live.choice import choose, choose_again, outside_dynamo
from tuner.live.foreign import from_cute
from tuner.live.naming import function_name, storable
from tuner.live.objects import SavedObjects
from tuner.live.reach import reachable
from tuner.live.signals import ignoring_errors, is_from_a_handler
from tuner.live.warm_up import Watch
from tuner.measure import nested
from tuner.measure.compiler import Binary
from tuner.measure.verify import PoisonedAllocations
from tuner.spec import loaded
from tuner.spec.code import code_of_module
from tuner.spec.config import Config, config_key
from tuner.spec.errors import InputError
from tuner.spec.outline import digest

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_Form = tuple[list[tuple[int, Callable[[Any], Any]]], dict[Any, Any]]
"""For one way to pass the arguments: where and how to read the values that matter, and the warm launches."""


def autotune(configs: Iterable[Mapping[str, Any]], key: Sequence[str] = ()) -> Callable[[Any], Any]:
    """Call the function with the fastest config's knobs as keywords.

    It is tuned at the first call with new dtypes, or new values of the arguments named in `key`, where
    a tensor counts by its shape. The configs check each other, what their trials write is undone, and the
    winner is stored. A call that passes every knob itself runs just that.
    """
    if callable(configs) or isinstance(configs, Mapping | str):
        raise InputError("write @tuner.autotune(configs=[{'knob': value}, ...], key=['argument', ...])")
    listed = list(configs)

    def decorate(function: Any) -> Any:
        tuned = _Tuned(function, listed, [key] if isinstance(key, str) else list(key))

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return torch.compiler.disable(call)(*args, **kwargs)
            values = (*args, *kwargs.values())
            keyed, warm = tuned.forms.get(form := (len(args), *kwargs)) or tuned.new_form(form)
            signature = tuned.call_signature(values), *[read(values[position]) for position, read in keyed]
            launch = warm.get(signature) or outside_dynamo(tuned.plan)(args, kwargs, warm, signature)
            return launch(*args, **kwargs)

        return call

    return decorate


class _Tuned:
    """A decorated function, with its configs and the choices made so far."""

    def __init__(self, function: Any, configs: list[Any], key: list[str]) -> None:
        self.function, self._key, self._parameters = function, key, inspect.signature(function)
        self.inner = inspect.unwrap(getattr(function, "func", function))
        self.inner = self.inner if inspect.isroutine(self.inner) else type(self.inner).__call__
        """The code behind any partial, wrapper or callable object, which gives the name and identity."""
        self.name = function_name(self.inner)
        self.originals = self._checked(configs)
        self.knobs = {knob for config in configs for knob in config}
        self.is_cute = cute.is_jit(function)
        self.call_signature = cute.call_signature if self.is_cute else _call_signature
        self.forms: dict[tuple[Any, ...], _Form] = {}
        self._chosen: dict[object, str] = {}
        self._watches: dict[object, Watch] = {}
        self._lock = threading.RLock()
        self._module = loaded.find(self.inner.__module__)  # This keeps the file's text as it is now.
        self._closure = [_constant(cell) for cell in getattr(self.inner, "__closure__", None) or ()]
        self._closure += [repr(storable(getattr(function, name, None))) for name in ("args", "keywords")]

    def new_form(self, form: tuple[Any, ...]) -> _Form:
        count, *keywords = form
        positional = [one for one in self._parameters.parameters.values() if one.kind <= one.VAR_POSITIONAL]
        names = [positional[min(at, len(positional) - 1)].name if positional else "" for at in range(count)]
        constants = cute.constants(self.function) if self.is_cute else ()
        keyed: list[tuple[int, Callable[[Any], Any]]] = [
            (position, _hashable if name in constants else _key_value)
            for position, name in enumerate([*names, *keywords])
            if name in self._key or name in constants
        ]
        return self.forms.setdefault(form, (keyed, {}))

    def plan(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], warm: dict[Any, Any], signature: Any
    ) -> Any:
        """What serves these arguments, which it may take a tuning to find out."""
        bound = self._parameters.bind_partial(*args, **kwargs)
        if given := self.knobs & {*bound.arguments, *kwargs}:
            if not any(config.keys() <= given for config in self.originals.values()):
                raise InputError(
                    f"the tuner sets {', '.join(sorted(given))} of {self.name}: pass every knob, or none"
                )
            return self.function
        bound.apply_defaults()
        arguments = {
            name: value for name, value in (bound.arguments | kwargs).items() if name not in self.knobs
        }
        key = {name: _key_value(arguments[name]) for name in self._key if name in arguments}
        call = _FunctionCall(self, args, kwargs, arguments, key)
        with self._lock:
            if (name := self._chosen.get(call.key)) is None:
                choice = choose(call, may_run=is_real(call.arguments)) if len(self.originals) > 1 else None
                name = choice.keys[0] if choice else next(iter(self.originals))
                if choice and not choice.lasting:
                    return call.first_launch(name)
                self._chosen[call.key], self._watches[call.key] = name, Watch(choice.blanks if choice else ())
            elif (watch := self._watches[call.key]) and watch.sees_values(call.arguments, call.where):
                name = self._chosen[call.key] = choose_again(call, watch) or name
            # A watched call must come here again, so its launch is kept where the warm path does not look.
            slot = (name, signature) if self._watches[call.key] else signature
        launch = warm.get((name, signature)) or call.first_launch(name, keep_loaded=True)
        return warm.setdefault(slot, launch)

    @cached_property
    def op(self) -> LiveOperator:
        has_file = self._module and self._module.path
        # Nothing can tell whether a notebook's code is the same as any other, so it equals none.
        code = code_of_module(self.inner.__module__).digest if has_file else os.urandom(8).hex()
        op = (cute.CuteOperator if self.is_cute else LiveOperator)(
            self.name, digest(repr((code, self._closure)).encode()), (), map(_stored, self.originals.values())
        )
        op.sources = (self.inner.__module__,) if has_file else ()
        return op

    def _checked(self, configs: list[Any]) -> dict[str, Mapping[str, Any]]:
        """The configs by key."""
        if not configs or not all(isinstance(config, Mapping) for config in configs):
            raise InputError(f"the configs of {self.name} must be one or more dicts of its keywords")
        parameters = self._parameters.parameters
        if not any(one.kind == one.VAR_KEYWORD for one in parameters.values()):
            for name in (*self._key, *(knob for config in configs for knob in config)):
                if name not in parameters:
                    raise InputError(
                        f"{self.name} has no argument {name!r:.60}: it has {', '.join(parameters)}"
                    )
        by_key: dict[str, Mapping[str, Any]] = {}
        for config in configs:
            if by_key.setdefault(key := config_key(_stored(config)), dict(config)) != config:
                raise InputError(
                    f"two configs of {self.name} would both be stored as {key}: give their values names"
                )
        return by_key


class _FunctionCall(Call):
    """A call of a decorated function. What it can reach through its globals is restored too."""

    def __init__(
        self,
        tuned: _Tuned,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arguments: dict[str, Any],
        key: dict[str, Any],
    ) -> None:
        self._tuned, self._args, self._kwargs = tuned, args, kwargs
        seen = {name: from_cute(value) for name, value in arguments.items()}
        tensors = tensors_of(seen).values()
        reached, self._rewinds = reachable(tuned.function, seen, tuned.inner.__module__)
        reached |= seen
        devices = [one.device for one in tensors or tensors_of(reached).values() if one.device.type != "meta"]
        where = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        if not devices and torch.cuda.is_initialized():
            where = torch.device("cuda", torch.cuda.current_device())
        super().__init__(tuned.op, reached | gradients_of(reached), key, dtypes_of(seen), where)
        self._compiled: dict[str, cute.Compiled | None] = {}
        self._launches: dict[int, Callable[..., Any]] = {}

    @cached_property
    def _objects(self) -> SavedObjects:
        return SavedObjects(self.arguments, self.where, self._rewinds)

    def first_launch(self, key: str, keep_loaded: bool = False) -> Callable[..., Any]:
        """This config's launch, or if it does not compile for these arguments, another's that does."""
        try:
            return self._launch(key, keep_loaded)
        except Exception as error:
            for other in () if is_from_a_handler(error) else known.usable(self):
                with ignoring_errors():
                    return self._launch(other, keep_loaded)
            raise

    def _launch(self, key: str, keep_loaded: bool = False) -> Callable[..., Any]:
        compiled = self._cute(key)
        if compiled:
            return compiled.launch(keep_loaded)
        return partial(self._tuned.function, **self._tuned.originals[key])

    def prepare(self) -> None:
        """Every run draws the same random numbers, and so does the program afterwards."""
        self._objects.restore()

    def rehearse(self, run: Callable[[], object]) -> None:
        self._objects.rehearse(run)

    @property
    def forgets_builds(self) -> bool:
        return self._objects.has_work_done_once

    def finish(self) -> None:
        self._objects.restore_all()

    def run(self, config: Config, inspect: Callable[[Any], None] | None = None) -> None:
        if id(config) not in self._launches:
            self._launches[id(config)] = self._launch(config_key(config))
        if inspect:
            self._objects.restore_all()
        with PoisonedAllocations() if inspect else nullcontext():
            result = self._launches[id(config)](*self._args, **self._kwargs)
        if inspect:
            inspect(result)

    def binary(self, config: Config) -> Binary | None:
        compiled = self._cute(config_key(config))
        return compiled.binary() if compiled else None

    def _cute(self, key: str) -> cute.Compiled | None:
        """None unless it is a `@cute.jit` function that can be compiled ahead for these arguments."""
        tuned = self._tuned
        if tuned.is_cute and key not in self._compiled and not self.device.is_cpu:
            self._compiled[key] = None
            with suppress(TypeError):
                knobs = tuned.originals[key]
                self._compiled[key] = cute.Compiled(
                    self.op, tuned.function, self._args, self._kwargs, knobs, self.device
                )
        return self._compiled.get(key)


def _stored(config: Mapping[str, Any]) -> Config:
    return {knob: storable(value) for knob, value in config.items()}


def _constant(cell: Any) -> str:
    """What a factory gave the function that it made, as far as that is a constant or a function."""
    with suppress(ValueError):  # The cell is still empty.
        value = cell.cell_contents
        if isinstance(value, (*_PLAIN, tuple, type)) or inspect.isfunction(value):
            return repr(storable(value))
    return ""


def _call_signature(values: Iterable[Any]) -> tuple[Any, ...]:
    """The dtypes and devices of a call."""
    return tuple(
        [
            (value.dtype, value.device)
            if isinstance(value, Tensor)
            else None
            if isinstance(value, _PLAIN)
            else _call_signature(value.values() if isinstance(value, dict) else value)
            if isinstance(value, list | tuple | dict)
            else getattr(value, "dtype", None) or getattr(value, "element_type", None)
            for value in values
        ]
    )


def _hashable(value: Any) -> Any:
    """The value in a form that can be hashed."""
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


def _key_value(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if hasattr(value, "shape") and value.shape != ():
        return tuple(value.shape)
    if isinstance(value, list | tuple):
        return tuple(map(_key_value, value))
    if isinstance(value, Mapping | SimpleNamespace) or is_dataclass(type(value)):
        items = nested.children(value) or {}
        return tuple(sorted((str(name), _key_value(item)) for name, item in items.items()))
    return () if isinstance(value, Tensor) else storable(value)

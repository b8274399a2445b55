"""From a call to its launch, in one dictionary lookup."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from tuner.runtime import background, fallback, misses, session
from tuner.runtime.devices import describe
from tuner.runtime.kernel_cache import build
from tuner.spec import registry
from tuner.spec.choice import Choice
from tuner.spec.composite import CompositeOperator
from tuner.spec.config import Config, config_key
from tuner.spec.device import Device
from tuner.spec.errors import AllConfigsWrongError, InputError
from tuner.spec.keys import distance
from tuner.spec.operator import Launch, Operator
from tuner.spec.problem import Bucket, Problem

if TYPE_CHECKING:
    import torch

MAX_SIGNATURES = 8192
_dispatchers: WeakSet[Dispatcher] = WeakSet()


class _Chosen(NamedTuple):
    problem: Problem
    device: Device
    choice: Choice
    has_run: bool


class Dispatcher:
    """An operator's launches, by call signature.

    The operator's function makes a cheap signature of its arguments: calls with equal signatures must be
    equally valid, on one device and in one bucket. It looks that up in `launches`, and only on a miss
    checks the arguments and calls `plan`. A signature's first launch is watched, so that another config can
    take over if it fails. Once it has run, `launches` has the bare launch.
    """

    def __init__(self, op: Operator) -> None:
        self.op = registry.register(op)
        self.launches: dict[Hashable, Launch] = {}
        self._chosen: dict[Hashable, _Chosen] = {}
        self._failed: dict[tuple[Bucket, Device], frozenset[str]] = {}
        """The keys of the configs that gave way to another, so that further signatures do not try them."""
        self._lock = threading.Lock()
        _dispatchers.add(self)

    def plan(
        self,
        signature: Hashable,
        shape: Mapping[str, object],
        where: torch.device,
        forced: Config | None = None,
    ) -> Launch:
        """The launch for a new signature: of the `forced` config, or else of the resolved one."""
        problem, device = self.op.problem(shape), describe(where)
        if forced is None:
            return self._stand_in(signature, problem, device) or self._choose(signature, problem, device)
        bucket = self.op.bucket(problem)
        if (config := self.op.restore(forced, bucket, device)) is None:
            raise InputError(f"{dict(forced)} is not a legal config of {self.op.name} for {bucket.key}")
        launch = build(self.op, config, problem, device, keep_loaded=True)
        with self._lock:
            self._keep(signature, launch)
        return launch

    def recover(self, signature: Hashable, error: Exception, *args: Any) -> Any:
        """Run a call again with another config, after a launch that had worked before raised `error`.

        A cluster may no longer fit, say, once a green context is current. The caller vouches that the failed
        launch has changed no input.
        """
        chosen = self._chosen.get(signature)
        if not (chosen and chosen.has_run and fallback.is_launch_failure(error)):
            raise error
        _, result = self._substitute(session.current(), signature, chosen, error, args, kwargs={})
        return result

    def _stand_in(self, signature: Hashable, problem: Problem, device: Device) -> Launch | None:
        """While the chosen kernel compiles in the background, the nearest bucket's may do instead."""
        op, bucket = self.op, self.op.bucket(problem)
        config = session.current().choose(op, bucket, device).config
        path, implementation = background.hurry(op, config, problem, device), op.implementation(config)
        if not (path and background.may_stand_in(path) and implementation.is_interchangeable(problem)):
            return None
        with self._lock:
            loaded = [one.choice for one in self._chosen.values() if one.has_run and one.device == device]
        loaded = [one for one in loaded if one.bucket.exact == bucket.exact]
        loaded = [one for one in loaded if op.implementation(one.config) is implementation]
        if not loaded:
            return None
        nearest = min(loaded, key=lambda one: distance(one.bucket.ranges, bucket.ranges))
        launch = build(op, nearest.config, problem, device, keep_loaded=True)

        def meanwhile(*args: Any) -> Any:
            if background.may_stand_in(path):
                return launch(*args)
            return self._choose(signature, problem, device)(*args)

        with self._lock:
            self._keep(signature, meanwhile)
        return meanwhile

    def _choose(self, signature: Hashable, problem: Problem, device: Device) -> Launch:
        """Install the first choice that builds, behind a wrapper that watches its first launch."""
        active, place = session.current(), (self.op.bucket(problem), device)
        failed = set(self._failed.get(place, ()))
        choice, built = next(fallback.launches(active, self.op, problem, device, failed))
        if failed:
            self._failed[place] = frozenset(failed)
        launch = misses.counted(built, self.op, problem, device, choice)
        chosen, has_run = _Chosen(problem, device, choice, has_run=False), False

        def first_launch(*args: Any, **kwargs: Any) -> Any:
            nonlocal launch, has_run
            if has_run:  # The caller has kept what `plan` returned.
                return launch(*args, **kwargs)
            writes = self._write_counts(args)
            try:
                result = launch(*args, **kwargs)
                self._install(active, signature, launch, chosen._replace(has_run=True))
            except Exception as error:
                if not fallback.is_launch_failure(error) or self._write_counts(args) != writes:
                    raise
                launch, result = self._substitute(active, signature, chosen, error, args, kwargs)
            has_run = True
            return result

        self._install(active, signature, first_launch, chosen)
        return first_launch

    def _substitute(
        self,
        active: session.Session,
        signature: Hashable,
        chosen: _Chosen,
        error: Exception,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> tuple[Launch, Any]:
        """The first other config that runs the call, with its result. If none does, nothing changes."""
        problem, device, place = chosen.problem, chosen.device, (chosen.choice.bucket, chosen.device)
        failed = {*self._failed.get(place, ()), config_key(chosen.choice.config)}
        with suppress(Exception):  # The first error is the one that tells the cause.
            for choice, built in fallback.launches(active, self.op, problem, device, failed):
                writes = self._write_counts(args)
                try:
                    result = built(*args, **kwargs)
                except Exception:
                    if self._write_counts(args) != writes:
                        break
                    failed.add(config_key(choice.config))
                    continue
                fallback.report(self.op, chosen.choice, f"does not launch ({error!r:.200})", choice)
                self._failed[place] = frozenset(failed)
                launch = misses.counted(built, self.op, problem, device, choice)
                self._install(active, signature, launch, _Chosen(problem, device, choice, has_run=True))
                return launch, result
        raise error

    def _write_counts(self, args: Iterable[Any]) -> list[object]:
        """These change once PyTorch may have written to an argument, after which the call cannot run again.

        The built-in implementations change no input before their kernel has been launched.
        """
        return [] if isinstance(self.op, CompositeOperator) else list(_versions(args))

    def _install(self, active: session.Session, signature: Hashable, launch: Launch, chosen: _Chosen) -> None:
        with self._lock:
            if active is session.current():  # Else a refresh came between, and the next call plans again.
                self._keep(signature, launch)
                self._chosen[signature] = chosen

    def _keep(self, signature: Hashable, launch: Launch) -> None:
        self.launches[signature] = launch
        if len(self.launches) > MAX_SIGNATURES:
            oldest = next(iter(self.launches))
            del self.launches[oldest]
            self._chosen.pop(oldest, None)

    def _choose_again(self) -> None:
        with self._lock:
            chosen = list(self._chosen.items())
        self._failed.clear()
        for signature, one in chosen:
            try:
                self._choose(signature, one.problem, one.device)
            except AllConfigsWrongError:  # The next call plans again, and raises this.
                with self._lock:
                    self.launches.pop(signature, None)
                    self._chosen.pop(signature, None)


def items_of(value: Any) -> Iterable[Any] | None:
    """What an argument holds, if it is a container."""
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, dict):
        return value.items()
    if hasattr(kind := type(value), "__dataclass_fields__"):
        return kind, *(getattr(value, field.name) for field in fields(value))
    return None


def _versions(values: Iterable[Any]) -> Iterator[object]:
    for value in values:
        if (items := items_of(value)) is not None:
            yield from _versions(items)
        elif hasattr(value, "is_inference"):  # Such a tensor counts no writes, so it may have had one.
            yield object() if value.is_inference() else value._version


def reset() -> None:
    """Make every signature plan again. A forked child does, to count and to refresh for itself."""
    for dispatcher in _dispatchers:
        dispatcher._lock = threading.Lock()
        dispatcher.launches.clear()
        dispatcher._chosen.clear()
        dispatcher._failed.clear()


def _follow_refresh() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher._choose_again()


session.on_change.append(_follow_refresh)
os.register_at_fork(after_in_child=reset)

"""Counts the calls that had no winner of their own, and notes them away from the calling thread."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock

from tuner.runtime import session
from tuner.runtime.files import replacing
from tuner.runtime.notices import warn_once
from tuner.runtime.sources import SERVICE_WAIT_S
from tuner.runtime.stopwatch import Stopwatch
from tuner.spec import settings
from tuner.spec.choice import MAX_CALLS, MAX_MISSES, MISS_BATCH, Choice, Miss
from tuner.spec.device import Device
from tuner.spec.errors import StorageError, TunerError
from tuner.spec.implementation import Implementation, Launch
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem
from tuner.spec.records import Key

_GATHER_S, _FLUSH_S = 1.0, 10.0
_QUIET_REPORT_S = 60.0
"""How often a process that misses nothing reports its tuned calls."""


@dataclass(slots=True)
class _Count:
    """Calls so far, with how many of them the cache folder has (`noted`) and the service has (`sent`)."""

    calls: int = 0
    noted: int = 0
    sent: int = 0
    sent_at: float = field(default_factory=time.monotonic)


@dataclass(slots=True, kw_only=True)
class _Tally(_Count):
    miss: Miss
    stopwatch: Stopwatch | None
    """For an operator with no cost model."""
    revision: int = 0
    """The latest that had no winner for it."""


class _Flusher(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="tuner-misses", daemon=True)
        self.news, self.ending = threading.Event(), threading.Event()

    def run(self) -> None:
        while not self.ending.is_set():
            self.news.wait(_FLUSH_S)
            self.ending.wait(_GATHER_S)
            self.news.clear()
            _note()
            _report()
        _report(everything=True)


_tuned = _Count()
_tallies: dict[Key, _Tally] = {}
_noting, _reporting = threading.Lock(), threading.Lock()
_flushers: dict[int, _Flusher] = {}
"""By process id, as a thread does not survive a fork."""


def counted(launch: Launch, op: Operator, problem: Problem, device: Device, choice: Choice) -> Launch:
    """The launch, counting its calls as misses of its bucket. Tuned calls are counted only for a service."""
    if choice.source == "tuned":
        if not _has_service():
            return launch
        _flusher()
        return _counting(launch, _tuned)
    key = Key(op.name, op.version, device.arch, device.name, choice.bucket)
    if key not in _tallies and len(_tallies) >= MAX_MISSES:
        return launch
    has_model = type(op.implementation(choice.config)).cost is not Implementation.cost
    time_us = choice.time_us or min(float(op.cost(choice.config, problem, device)), 1e12)
    stopwatch = None if has_model else Stopwatch(on_gpu=not device.is_cpu)
    tally = _tallies.setdefault(key, _Tally(miss=Miss(key, dict(problem), 0, time_us), stopwatch=stopwatch))
    tally.revision = choice.revision
    _flusher().news.set()
    return _counting(_timing(launch, tally.stopwatch) if tally.stopwatch else launch, tally)


def flush() -> None:
    """Note the calls counted since the last time: in the cache folder, and to the service given a token."""
    _note()
    _report(everything=True)


def noted(cache: Path) -> list[Miss]:
    path = cache / "misses.json"
    try:
        return [Miss.from_json(data) for data in json.loads(path.read_bytes())["misses"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        warn_once("notes", f"cannot read the misses noted in {path}: counting afresh")
        return []


def clear(cache: Path, keys: Collection[Key]) -> None:
    try:
        if any(miss.key in keys for miss in noted(cache)):
            _edit(cache, lambda old: [miss for miss in old if miss.key not in keys])
    except OSError as error:
        raise StorageError(f"cannot clear the misses noted in {cache}: {error}") from None


def merged(misses: Iterable[Miss], add: bool) -> list[Miss]:
    """One miss for each key, the most at stake first. Counts of the very same calls are not added."""
    found: dict[Key, Miss] = {}
    for miss in misses:
        earlier = found[miss.key].calls if miss.key in found else 0
        calls = earlier + miss.calls if add else max(earlier, miss.calls)
        found[miss.key] = replace(miss, calls=min(calls, MAX_CALLS))
    return sorted(found.values(), key=lambda miss: -miss.at_stake_us)[:MAX_MISSES]


def reset() -> None:
    """Drop the counts, as a forked child must: they are its parent's to note."""
    global _noting, _reporting, _tuned
    _noting, _reporting, _tuned = threading.Lock(), threading.Lock(), _Count()
    _tallies.clear()


def _counting(launch: Launch, count: _Count) -> Launch:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = launch(*args, **kwargs)
        count.calls += 1  # Only now does a first call have a time to go with it.
        return result

    return call


def _timing(launch: Launch, stopwatch: Stopwatch) -> Launch:
    def call(*args: Any, **kwargs: Any) -> Any:
        return stopwatch.time(launch, args, kwargs) if stopwatch.running else launch(*args, **kwargs)

    return call


def _has_service() -> bool:
    return session.current().source.is_service and settings.token() is not None


def _edit(cache: Path, change: Callable[[list[Miss]], list[Miss]]) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "misses.lock", timeout=5), replacing(cache / "misses.json") as partial:
        partial.write_text(json.dumps({"misses": [miss.to_json() for miss in change(noted(cache))]}))


def _uncounted(since: str) -> list[tuple[_Tally, Miss]]:
    """Each tally that has grown past its attribute `since`, with the difference."""
    grown = ((tally, tally.calls - getattr(tally, since)) for tally in list(_tallies.values()))
    return [
        (tally, replace(tally.miss, calls=calls, time_us=_time_us(tally))) for tally, calls in grown if calls
    ]


def _time_us(tally: _Tally) -> float:
    return (tally.stopwatch and tally.stopwatch.median_us()) or tally.miss.time_us


def _note() -> None:
    with _noting:
        if not (new := _uncounted("noted")):
            return
        cache = session.current().source.cache
        try:
            _edit(cache, lambda old: merged([*old, *(miss for _, miss in new)], add=True))
        except OSError as error:
            warn_once("cache", f"cannot write to the cache folder {cache}: {error}")
            return
        for tally, miss in new:
            tally.noted += miss.calls


def _report(everything: bool = False) -> None:
    with _reporting, suppress(TunerError):  # What the service did not take goes with the next report.
        if not ((_tallies or _tuned.calls) and _has_service()):
            return
        new = sorted(_uncounted("sent"), key=lambda pair: pair[0].revision)
        for revision, pairs in groupby(new, key=lambda pair: pair[0].revision):
            alike = list(pairs)
            for start in range(0, len(alike), MISS_BATCH):
                _send(alike[start : start + MISS_BATCH], revision)
        if _tuned.calls > _tuned.sent and (everything or time.monotonic() - _tuned.sent_at > _QUIET_REPORT_S):
            _send([], 0)


def _send(batch: list[tuple[_Tally, Miss]], revision: int) -> None:
    from tuner.runtime.client import Client

    client, tuned_calls = Client(str(session.current().source.url), settings.token()), _tuned.calls
    body = json.dumps({"misses": [miss.to_json() for _, miss in batch]})
    client.post("/v1/misses", body, {"revision": revision, "tuned_calls": tuned_calls - _tuned.sent})
    _tuned.sent, _tuned.sent_at = tuned_calls, time.monotonic()
    for tally, miss in batch:
        tally.sent += miss.calls


def _flusher() -> _Flusher:
    new = _Flusher()
    if (flusher := _flushers.setdefault(os.getpid(), new)) is new:
        flusher.start()
        if (children := sys.modules.get("multiprocessing.util")) is not None:
            children.Finalize(None, _finish, exitpriority=0)  # Its workers leave without running atexit.
    return flusher


@atexit.register
def _finish() -> None:
    """The last report gets one bounded wait, or none if the service has already cost one."""
    _note()
    if (flusher := _flushers.pop(os.getpid(), None)) and not session.current().failure:
        flusher.ending.set()
        flusher.news.set()
        flusher.join(SERVICE_WAIT_S)


os.register_at_fork(after_in_child=reset)

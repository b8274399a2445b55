"""Counts the calls that had no winner of their own, and notes them away from the calling thread."""

from __future__ import annotations

import atexit
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from tuner.runtime import session
from tuner.runtime.files import replacing
from tuner.runtime.notices import warn_once
from tuner.runtime.sources import SERVICE_WAIT_S
from tuner.spec import settings
from tuner.spec.choice import MAX_CALLS, MAX_MISSES, MISS_BATCH, Choice, Miss
from tuner.spec.device import Device
from tuner.spec.errors import StorageError, TunerError
from tuner.spec.operator import Launch, Operator
from tuner.spec.problem import Problem
from tuner.spec.records import Key

_GATHER_S, _FLUSH_S = 1.0, 10.0


@dataclass(slots=True)
class _Tally:
    miss: Miss
    calls: int = 0
    noted: int = 0
    sent: int = 0


class _Flusher(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="tuner-misses", daemon=True)
        self.news, self.ending = threading.Event(), threading.Event()

    def run(self) -> None:
        while not self.ending.is_set():
            self.news.wait(_FLUSH_S)
            self.ending.wait(_GATHER_S)
            self.news.clear()
            flush()
        _report()


_tallies: dict[Key, _Tally] = {}
_noting, _reporting = threading.Lock(), threading.Lock()
_flushers: dict[int, _Flusher] = {}
"""By process id, as a thread does not survive a fork."""


def counted(launch: Launch, op: Operator, problem: Problem, device: Device, choice: Choice) -> Launch:
    """The launch, counting its calls as misses of its bucket."""
    key = Key(op.name, op.version, device.arch, device.name, choice.bucket)
    if key not in _tallies and len(_tallies) >= MAX_MISSES:
        return launch
    miss = Miss(key, dict(problem), 0, _estimate_us(op, problem, device, choice))
    tally = _tallies.setdefault(key, _Tally(miss))
    _flusher().news.set()

    def call(*args: Any, **kwargs: Any) -> Any:
        tally.calls += 1
        return launch(*args, **kwargs)

    return call


def flush() -> None:
    """Note the calls counted since the last time: in the cache folder, and to the service given a token."""
    _note()
    _report()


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
    global _noting, _reporting
    _noting, _reporting = threading.Lock(), threading.Lock()
    _tallies.clear()


def _estimate_us(op: Operator, problem: Problem, device: Device, choice: Choice) -> float:
    if choice.time_us is not None:
        return choice.time_us
    if type(op).cost is not Operator.cost:
        return min(float(op.cost(choice.config, problem, device)), 1e12)
    # With no cost model, larger problems at least rank above smaller ones.
    return min(1 + math.prod(max(size, 1) for size in problem.values() if type(size) is int) / 1e6, 1e12)


def _edit(cache: Path, change: Callable[[list[Miss]], list[Miss]]) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "misses.lock", timeout=5), replacing(cache / "misses.json") as partial:
        partial.write_text(json.dumps({"misses": [miss.to_json() for miss in change(noted(cache))]}))


def _uncounted(since: str) -> list[tuple[_Tally, Miss]]:
    """Each tally that has grown past its attribute `since`, with the difference."""
    grown = ((tally, tally.calls - getattr(tally, since)) for tally in list(_tallies.values()))
    return [(tally, replace(tally.miss, calls=calls)) for tally, calls in grown if calls > 0]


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


def _report() -> None:
    with _reporting, suppress(TunerError):  # What the service did not take goes with the next report.
        if not ((new := _uncounted("sent")) and session.current().source.is_service and settings.token()):
            return
        from tuner.runtime.client import Client

        client = Client(str(session.current().source.url), settings.token())
        for start in range(0, len(new), MISS_BATCH):
            batch = new[start : start + MISS_BATCH]
            client.post("/v1/misses", json.dumps({"misses": [miss.to_json() for _, miss in batch]}))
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

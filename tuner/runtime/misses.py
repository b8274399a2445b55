"""Counts the calls that had no winner of their own, and notes them away from the calling thread."""

from __future__ import annotations

import atexit
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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

_FIRST_FLUSH_S, _FLUSH_S = 1.0, 10.0


@dataclass(slots=True)
class _Tally:
    miss: Miss
    calls: int = 0
    noted: int = 0
    sent: int = 0


_tallies: dict[Key, _Tally] = {}
_lock = threading.Lock()
_flusher: dict[str, threading.Thread] = {}


def counted(launch: Launch, op: Operator, problem: Problem, device: Device, choice: Choice) -> Launch:
    """The launch, counting its calls as misses of its bucket."""
    key = Key(op.name, op.version, device.arch, device.name, choice.bucket)
    if key not in _tallies and len(_tallies) >= MAX_MISSES:
        return launch
    miss = Miss(key, dict(problem), 0, _estimate_us(op, problem, device, choice))
    tally = _tallies.setdefault(key, _Tally(miss))
    _start()

    def call(*args: Any, **kwargs: Any) -> Any:
        tally.calls += 1
        return launch(*args, **kwargs)

    return call


def flush() -> None:
    """Note the calls counted since the last time: in the cache folder, and to the service given a token."""
    with _lock:
        counts = [(tally, tally.calls) for tally in list(_tallies.values())]
        source = session.current().source
        if new := [
            replace(tally.miss, calls=calls - tally.noted) for tally, calls in counts if calls > tally.noted
        ]:
            try:
                _edit(source.cache, lambda old: merged([*old, *new], add=True))
            except OSError as error:
                warn_once("cache", f"cannot write to the cache folder {source.cache}: {error}")
            for tally, calls in counts:
                tally.noted = calls
        unsent = [(tally, calls) for tally, calls in counts if calls > tally.sent]
        with suppress(TunerError):  # What the service did not take goes with the next report.
            if unsent and source.is_service and (token := settings.token()):
                _report(str(source.url), token, unsent)


def noted(cache: Path) -> list[Miss]:
    path = cache / "misses.json"
    try:
        return [Miss.from_json(data) for data in json.loads(path.read_bytes())["misses"]]
    except FileNotFoundError:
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
    global _lock
    _lock = threading.Lock()
    _tallies.clear()


def _estimate_us(op: Operator, problem: Problem, device: Device, choice: Choice) -> float:
    if choice.time_us is not None:
        return choice.time_us
    if type(op).cost is not Operator.cost:
        return min(float(op.cost(choice.config, problem, device)), 1e12)
    # With no cost model, larger problems at least rank above smaller ones.
    return min(1 + math.prod(max(size, 1) for size in problem.values() if type(size) is int) / 1e6, 1e12)


def _edit(cache: Path, change: Callable[[list[Miss]], list[Miss]]) -> None:
    from filelock import FileLock

    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "misses.lock", timeout=5), replacing(cache / "misses.json") as partial:
        partial.write_text(json.dumps({"misses": [miss.to_json() for miss in change(noted(cache))]}))


def _report(url: str, token: str, unsent: list[tuple[_Tally, int]]) -> None:
    from tuner.runtime.client import Client

    client = Client(url, token, SERVICE_WAIT_S)
    for start in range(0, len(unsent), MISS_BATCH):
        batch = unsent[start : start + MISS_BATCH]
        misses = [replace(tally.miss, calls=calls - tally.sent).to_json() for tally, calls in batch]
        client.post("/v1/misses", {"misses": misses})
        for tally, calls in batch:
            tally.sent = calls


def _start() -> None:
    thread = threading.Thread(target=_keep_flushing, name="tuner-misses", daemon=True)
    if _flusher.setdefault(str(os.getpid()), thread) is thread:
        import filelock  # noqa: F401  An exiting interpreter cannot import it: it starts thread pools.

        thread.start()
        if (children := sys.modules.get("multiprocessing.util")) is not None:
            children.Finalize(None, _finish, exitpriority=0)  # Its workers leave without running atexit.


def _keep_flushing() -> None:
    time.sleep(_FIRST_FLUSH_S)
    while True:
        flush()
        time.sleep(_FLUSH_S)


@atexit.register
def _finish() -> None:
    if _tallies:
        flush()


os.register_at_fork(after_in_child=reset)

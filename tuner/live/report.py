"""What live tuning did in this process, told on stderr as it ends."""

import atexit
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import util

from tuner.spec.labels import bucket_label, counted
from tuner.spec.records import Key

_MOST_REMARKS = 8
_LAST_WAIT_S = 10.0


class Report:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        self._remarks: list[str] = []
        self._background: list[threading.Thread] = []
        self._pid = os.getpid()
        atexit.register(self.finish)
        util.Finalize(None, self.finish, exitpriority=0)  # A forked `multiprocessing` child skips atexit.

    def count(self, what: str, seconds: float = 0.0) -> None:
        self.counts[what] += 1
        self.seconds[what] = self.seconds.get(what, 0.0) + seconds

    def remark(self, what: str, key: Key, text: str) -> None:
        self.counts[what] += 1
        self._remarks.append(f"{what}: {key.op} {bucket_label(key)}: {text}")

    def in_background(self, work: Callable[[], None]) -> None:
        """Run `work` after whatever was given before it. The process waits a little for it as it ends."""
        earlier = self._background[-1:]

        def run() -> None:
            for thread in earlier:
                thread.join()
            earlier.clear()
            work()

        self._background[:] = [threading.Thread(target=run, name="tuner-push", daemon=True)]
        self._background[0].start()

    def lines(self) -> list[str]:
        counts, seconds = self.counts, self.seconds
        parts = [
            f"{counted(counts['served'], 'kernel')} served in {seconds.get('served', 0):.1f} s",
            f"{counts['tuned']} tuned in {seconds.get('tuned', 0):.1f} s",
            *(f"{counts[what]} {what}" for what in ("unverified", "untuned") if counts[what]),
            f"{counted(counts['wrong'], 'config')} found wrong",
        ]
        remarks = sorted(self._remarks, key=lambda remark: not remark.startswith("wrong"))
        if (more := len(remarks) - _MOST_REMARKS) > 1:
            remarks[_MOST_REMARKS:] = [f"and {more} more: see `tuner show`"]
        return [", ".join(parts), *remarks] if counts else []

    def finish(self) -> None:
        if self._pid != os.getpid():
            return
        self._pid, lines, deadline = 0, self.lines(), time.monotonic() + _LAST_WAIT_S
        for thread in self._background:
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                lines.append("the service has not answered: send the new winners with `tuner push`")
        name = f"tuner (rank {os.environ['RANK']})" if "RANK" in os.environ else "tuner"
        with suppress(OSError, ValueError, AttributeError):  # The program may have closed stderr.
            sys.stderr.write("".join(f"{name}: {line}\n" for line in lines))
            sys.stderr.flush()


_reports: dict[int, Report] = {}


def current() -> Report:
    """A forked child has a report of its own."""
    return _reports.get(os.getpid()) or _reports.setdefault(os.getpid(), Report())


def reset() -> None:
    """Drop the report without printing it."""
    if report := _reports.pop(os.getpid(), None):
        report.counts.clear()

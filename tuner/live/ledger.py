"""The database as a live tuning uses it. If it cannot be used, the tuning goes on and nothing is kept."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from tuner.db.store import Store
from tuner.live import known, report
from tuner.live.call import Call
from tuner.runtime.notices import warn_once
from tuner.search.jobs import History, Result
from tuner.search.persistence import load_history, save
from tuner.spec import settings
from tuner.spec.config import config_key
from tuner.spec.errors import TunerError
from tuner.spec.keys import distance, key_from_json, read_ranges
from tuner.spec.labels import fields_text
from tuner.spec.provenance import provenance
from tuner.spec.records import Key, Outcome, Trial, Winner

_BARRING = (Outcome.WRONG_RESULT, Outcome.CRASH)
_CLOSE_DOUBLINGS = 0.5


class Ledger:
    def __init__(self, call: Call) -> None:
        self._call, self._code = call, provenance(call.op)
        self._store: Store | None = None
        self._standing: Winner | None = None
        self.has_close_neighbour = False
        """Whether `history` found a key of nearly these sizes whose search ran to its end."""

    def __enter__(self) -> Self:
        with _tolerated():
            self._store = Store()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._store:
            self._store.close()

    def blame(self, note: Any) -> None:
        """Store the trial that was running when an earlier process died."""
        with suppress(KeyError, TypeError, AttributeError):  # There is no note, or a damaged one.
            key, config = key_from_json(note["key"]), dict(note["config"])
            error = "the process died while this config ran"
            report.current().remark("skipped", key, f"{fields_text(config)}: an earlier process died in it")
            self._write(key, [Trial(config, dict(key.bucket.upper), Outcome.CRASH, self._code, error=error)])

    def history(self) -> History:
        """What is stored of this key and its neighbours. Configs that were wrong or fatal are barred."""
        call, history = self._call, History()
        if self._store:
            with _tolerated():
                history = load_history(self._store, call.key, [self._code.source_hash])
                self._standing = history.standing
                if not history.trials and (close := self._close_neighbour(self._store)):
                    self.has_close_neighbour = True
                    history = replace(history, related=[self._store.trials(close), *history.related])
        self._bar([trial for trials in (history.trials, *history.related) for trial in trials])
        # Arguments outside the key may have made a config fail to compile, so that is tried again.
        trials = [one for one in history.trials if one.outcome in (Outcome.OK, *_BARRING)]
        # Which configs are new is told by the winner's evidence, which unlike its knob values is exact.
        standing = history.standing and replace(
            history.standing, final=replace(history.standing.final, space=None)
        )
        return History(trials, standing, [*history.related, *self._remote_neighbours()])

    def keep(self, trials: Sequence[Trial], result: Result | None = None) -> None:
        if trials or result:
            self._write(self._call.key, trials, result)

    def _write(self, key: Key, trials: Sequence[Trial], result: Result | None = None) -> None:
        self._bar(trials)
        if not self._store:
            return
        with _tolerated():
            self._store.add_trials(key, trials)
            if result:
                save(self._store, result, self._standing)
            if settings.is_service(settings.source_url()) and settings.publish_token():
                from tuner.search.exchange import push  # The process may end while a thread still imports.

                report.current().in_background(partial(_push, push, key))

    def _bar(self, trials: Sequence[Trial]) -> None:
        failed = (one for one in trials if one.outcome in _BARRING and one.provenance == self._code)
        known.barred_here(self._call).update(config_key(trial.config) for trial in failed)

    def _close_neighbour(self, store: Store) -> Key | None:
        key = self._call.key
        apart = {
            winner.key: distance(winner.key.bucket.ranges, key.bucket.ranges)
            for winner in store.winners(key.op, key.arch, key.gpu)
            if winner.key.bucket.exact == key.bucket.exact
            and winner.provenance == self._code
            and winner.final.space
        }
        return min(
            (one for one in apart if apart[one] <= _CLOSE_DOUBLINGS), key=apart.__getitem__, default=None
        )

    def _remote_neighbours(self) -> list[list[Trial]]:
        """The nearest winner in a snapshot, as a trial. A service or an export gives no others."""
        ranges = self._call.key.bucket.ranges
        nearest = sorted(
            known.neighbours(self._call), key=lambda one: distance(read_ranges(one.ranges), ranges)
        )
        return [
            [Trial(json.loads(one.config), {}, Outcome.OK, one.provenance, one.time_us)]
            for one in nearest[:1]
        ]


@contextmanager
def _tolerated(consequence: str = "What is tuned now will be tuned again in the next run.") -> Iterator[None]:
    try:
        yield
    except TunerError as error:
        warn_once(consequence, f"{error}. {consequence}")


def _push(push: Any, key: Key) -> None:
    with _tolerated("Send the new winners later, with `tuner push`."), Store(mode="read") as store:
        push(store, keys=[key])

"""The first phase of a bucket's tuning: which candidates get a trial, and when the trials stop."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tuner.measure.compiler import CompilePool
from tuner.search.candidates import Candidate, TrialLog
from tuner.search.jobs import Options
from tuner.search.sampler import Measurement, Search
from tuner.spec.config import Config, to_json
from tuner.spec.records import Trial
from tuner.spec.trials import comparable

KnobValues = dict[str, list[Any]]
"""The values of each knob, as JSON data."""

# The samplers that cannot tell when to stop get this many trials, unless they are given a limit.
_DEFAULT_TRIALS = 64
# When the space grows after a search has ended, the stored trials already meet the stopping rule. So the new
# configs get this many trials regardless.
_FEWEST_NEW_CONFIGS = 8


class Exploration:
    """Queues candidates for their trials, and asks the pool for their binaries.

    `searched` are the knob values of an earlier search that ran to its end. If they are given, only the
    configs with some other value are tried.
    """

    def __init__(
        self,
        log: TrialLog,
        options: Options,
        pool: CompilePool,
        related: Sequence[Sequence[Trial]],
        cost: Callable[[Config], float] | None,
        searched: KnobValues | None,
    ) -> None:
        self._log, self._options, self._pool, self._cost = log, options, pool, cost
        self._added = [] if searched is None else [one for one in log.candidates if _is_new(one, searched)]
        allowed = log.candidates if searched is None else self._added
        self._untried = dict.fromkeys(one for one in allowed if one not in log.times)
        self._search: Search | None = None
        self._ran_out = False
        self.related = list(related)
        """The trials of other buckets, the most alike first. The list may grow until the first proposal."""
        self.queue: list[Candidate] = []
        """The candidates that are proposed, and not yet measured."""
        self.interrupted = False
        """Whether the budget ended the search while it had more to try."""

    @property
    def active(self) -> bool:
        """Whether there are configs left that are worth proposing."""
        if self.interrupted or self._ran_out or self._allowance <= 0 or not self._untried:
            return False
        if self._options.trials or self._log.best_us is None:
            return True
        if self._added and sum(one not in self._untried for one in self._added) < _FEWEST_NEW_CONFIGS:
            return True
        return not self._sampler().done

    @property
    def complete(self) -> bool:
        """Whether the search ended by our own rule, and not at a limit or the end of a user's sampler."""
        return not (self.interrupted or (self._options.reopens and self._untried))

    def begin_with(self, candidates: Iterable[Candidate]) -> None:
        """Queue these ahead of the sampler's proposals, as far as the limit on trials allows."""
        untried = [one for one in dict.fromkeys(candidates) if one in self._untried]
        limit = self._options.trials
        self._enqueue(untried[: max(0, limit - len(self._log.times))] if limit else untried)

    def propose(self, count: int) -> None:
        """Queue up to `count` of the sampler's proposals."""
        compiles = any(one.binary for one in self._untried)
        compiled = [one.config for one in self._untried if self._pool.has(one.binary)] if compiles else []
        configs = self._sampler().ask(int(min(count, self._allowance)), compiled=compiled)
        self._ran_out = not configs
        self._enqueue(filter(None, map(self._log.find, configs)))

    def measured(self, candidate: Candidate, time_us: float | None) -> None:
        self._untried.pop(candidate, None)
        if candidate in self.queue:
            self.queue.remove(candidate)
        if self._search:
            self._search.tell(candidate.config, time_us)

    @property
    def _allowance(self) -> float:
        """How many more configs may be proposed."""
        options, times = self._options, self._log.times
        has_end = options.budget or options.exhaustive or options.sampler == "auto"
        limit = options.trials or (None if has_end else _DEFAULT_TRIALS)
        used = sum(one in times for one in self._added) if self._added else len(times)
        return (limit or math.inf) - used - len(self.queue)

    def _enqueue(self, candidates: Iterable[Candidate]) -> None:
        for one in candidates:
            if one in self._untried:
                del self._untried[one]
                self.queue.append(one)
                self._pool.request(one.binary)

    def _sampler(self) -> Search:
        """It is made at first need, so that it can start from the buckets that have finished by then."""
        if self._search is None:
            log, known = self._log, {*self._untried, *self._log.times, *self.queue}
            sampler = self._options.sampler
            configs = [one.config for one in log.candidates if one in known]
            self._search = Search(
                configs,
                costs=list(map(self._cost, configs)) if self._cost else None,
                sampler=sampler if isinstance(sampler, str) else sampler.take(),
                seed=self._options.seed,
                earlier=[(one.config, time) for one, time in log.times.items()],
                related=[_measurements(trials) for trials in (log.stale, *self.related) if trials],
            )
        return self._search


def knob_values(candidates: Iterable[Candidate]) -> KnobValues:
    values: KnobValues = {}
    for candidate in candidates:
        for knob, value in to_json(candidate.config).items():
            if value not in values.setdefault(knob, []):
                values[knob].append(value)
    return values


def _measurements(trials: Sequence[Trial]) -> list[Measurement]:
    return [(trial.config, trial.time_us) for trial in comparable(trials)]


def _is_new(candidate: Candidate, searched: KnobValues) -> bool:
    return any(value not in searched.get(knob, ()) for knob, value in to_json(candidate.config).items())

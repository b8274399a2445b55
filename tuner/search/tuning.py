"""The tuning of one bucket: which configs to try, when to stop, and who meets in the final."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any

from tuner.measure import race
from tuner.measure.compiler import Binary, CompilePool
from tuner.measure.failures import Failure
from tuner.measure.protocol import Point, Timings
from tuner.runtime.resolution import consider
from tuner.runtime.snapshot import Snapshot
from tuner.search.jobs import Job, Options, Result, Status, commonest_cause, trial_of
from tuner.search.sampler import Measurement, Search
from tuner.spec.config import Config, config_key, to_json
from tuner.spec.provenance import provenance
from tuner.spec.records import Final, Finalist, Outcome, Trial, Winner

# One timing in the search can be this far off its steady-power value, so all within it reach the final.
_FINAL_WINDOW = 1.15
_FEWEST_FINALISTS, _MOST_FINALISTS = 3, 10
_LEADERS = 3
# Running out of time or memory may be the machine's doing, so it does not unseat a winner by itself.
_DISPROOFS = (Outcome.WRONG_RESULT, Outcome.CRASH, Outcome.COMPILE_ERROR)
# The samplers that cannot tell when to stop get this many trials, unless they are given a limit.
_DEFAULT_TRIALS = {"tpe": 64, "random": 64}


@dataclass(frozen=True)
class Candidate:
    key: str
    config: Config = field(compare=False)
    binary: Binary | None = field(compare=False)


class Tuning:
    """All of its state follows from the job's trials and standing winner, which is how a sweep resumes."""

    def __init__(self, job: Job, options: Options, pool: CompilePool) -> None:
        self.job, self.key, self._options, self._pool = job, job.key, options, pool
        self._provenance = provenance(job.op)
        self._space = {
            key: Candidate(key, config, Binary.of(job.op, config, job.problem, job.device))
            for config in job.op.ranked(self.key.bucket, job.device)
            for key in [config_key(config)]
        }
        self.compiles = any(candidate.binary for candidate in self._space.values())
        self._heuristic = next(iter(self._space.values()))
        self._standing = self._space.get(config_key(job.standing.config)) if job.standing else None
        shipped = (one.config for one in consider(Snapshot(), job.op, self.key.bucket, job.device))
        self._shipped = next((self._space[config_key(one)] for one in shipped if one is not None), None)
        self.trials = [trial for trial in job.trials if trial.provenance == self._provenance]
        self.related = list(job.related)
        self._resumed = len(self.trials)
        self._times: dict[Candidate, float | None] = {}
        """Each measured config's time at the job's problem, or None if it failed anywhere in the bucket."""
        for trial in self.trials:
            self._learn(trial)
        self._fresh = job.standing if job.standing and job.standing.provenance == self._provenance else None
        self._cut_short = False
        self._leaders = self._stale_leaders()
        self._open = self._unexplored()
        self.waiting: list[Candidate] = []
        """Proposed, and not yet measured."""
        self._enqueue(self._first_candidates())

    @property
    def best_us(self) -> float | None:
        return min(filter(None, self._times.values()), default=None)

    @property
    def refreshing(self) -> bool:
        """Whether a stale winner's leaders stand in for a search. Their final is their only trial."""
        return not all(map(self._failed, self._leaders))

    @property
    def searching(self) -> bool:
        """Whether there are configs left that are worth proposing."""
        if self._cut_short or self._room <= 0 or self.refreshing or not self._open:
            return False
        if self._options.trials or self.best_us is None or self._owed_to_newcomers():
            return True
        return not self._search.done

    def propose(self, count: int) -> None:
        cheap = [one.config for one in self._open if self._pool.has(one.binary)] if self.compiles else []
        configs = self._search.ask(int(min(count, self._room)), compiled=cheap)
        if not configs:
            self._open.clear()
        self._enqueue(self._space[config_key(config)] for config in configs)

    def cut_short(self) -> None:
        self._cut_short = self._cut_short or bool(self.waiting) or self.searching
        self.waiting.clear()

    def record(self, candidate: Candidate, outcome: float | Failure) -> Trial:
        trial = trial_of(candidate.config, self.job.problem, self._provenance, outcome)
        self.trials.append(trial)
        self._learn(trial)
        if candidate in self.waiting:
            self.waiting.remove(candidate)
        if "_search" in vars(self):
            self._search.tell(candidate.config, trial.time_us)
        return trial

    def finalists(self) -> list[Candidate]:
        """The defenders and the best few; nobody if the standing winner has already met them all."""
        if self._settled or not (self.best_us or self.waiting):
            return []
        best = self.best_us or math.inf
        ranked = sorted(((time, one) for one, time in self._times.items() if time), key=lambda pair: pair[0])
        few = [one for time, one in ranked[:_FEWEST_FINALISTS] if time < 3 * best]
        close = [one for time, one in ranked[:_MOST_FINALISTS] if time < _FINAL_WINDOW * best]
        return list(dict.fromkeys([*self.defenders(), *self.waiting, *few, *close]))

    def defenders(self) -> list[Candidate]:
        """Those who win a tie, in order."""
        holders = dict.fromkeys([self._standing, self._shipped, self._heuristic])
        return [one for one in holders if one and not self._failed(one)]

    def untimed(self, finalists: Sequence[Candidate], timings: Timings) -> dict[Candidate, float]:
        """The times of the finalists that had no trial before."""
        pairs = zip(finalists, timings.samples, strict=True)
        return {one: median(samples[0]) for one, samples in pairs if one not in self._times}

    def crown(self, finalists: Sequence[Candidate], points: Sequence[Point], timings: Timings) -> Result:
        entries = {
            one: Finalist(
                to_json(one.config),
                round(median(samples[0]), 3),
                round(race.score(samples, timings.samples[timings.winner]), 3),
                [[round(time, 3) for time in times] for times in samples],
            )
            for one, samples in zip(finalists, timings.samples, strict=True)
        }
        champion, heuristic = finalists[timings.winner], entries.get(self._heuristic)
        final = Final(
            [{"problem": dict(problem), "scenario": scenario} for problem, scenario in points],
            sorted(entries.values(), key=lambda entry: entry.score_us),
            len(self.trials),
            self._searched_space(),
        )
        floor_us = self.job.device.floor_us(timings.work) if timings.work else None
        entry, heuristic_us = entries[champion], heuristic.time_us if heuristic else None
        winner = Winner(
            self.key, entry.config, self._provenance, entry.time_us, heuristic_us, floor_us, final
        )
        return self._result(Status.CONFIRMED if champion == self._standing else Status.TUNED, winner)

    def without_final(self) -> Result:
        """The result where `finalists` is empty."""
        if self._settled:
            return self._result(Status.UNCHANGED, self._fresh)
        if self._cut_short:
            return self._result(Status.OUT_OF_TIME)
        last = {config_key(trial.config): trial for trial in self.trials}
        return self.fail(f"every config that was tried failed: {commonest_cause(list(last.values()))}")

    def fail(self, error: str, status: Status = Status.FAILED) -> Result:
        return self._result(status, error=error)

    def _result(self, status: Status, winner: Winner | None = None, error: str | None = None) -> Result:
        new = self.trials[self._resumed :]
        failures = sum(trial.outcome != Outcome.OK for trial in new)
        own = [trial for trial in self.trials if self._space.get(config_key(trial.config)) == self._standing]
        disproved = bool(not winner and self._standing and own and own[-1].outcome in _DISPROOFS)
        cause = commonest_cause(new) if failures else None
        return Result(self.key, self.job.problem, status, winner, len(new), failures, error, cause, disproved)

    @property
    def _settled(self) -> bool:
        """Whether no trial is newer than the standing winner's final. An imported one may have none."""
        if not (self._fresh and self._standing):
            return False
        return len(self.trials) == self._resumed and self._resumed in (0, self._fresh.final.trials)

    @property
    def _room(self) -> float:
        """How many more configs may be proposed."""
        options = self._options
        limit = options.trials or (None if options.budget else _DEFAULT_TRIALS.get(options.sampler))
        if self._newcomers and not options.trials:
            return (
                (limit or math.inf) - len(self.waiting) - sum(one in self._times for one in self._newcomers)
            )
        return (limit or math.inf) - len(self._times) - len(self.waiting)

    @cached_property
    def _finished(self) -> Winner | None:
        """The standing winner, if its search ran to its end and this sweep asks for no longer one."""
        longer = self._options.trials or self._options.sampler == "grid"
        done = self._fresh and self._fresh.final.space is not None
        return self._fresh if done and not longer and self._standing in self.defenders() else None

    @cached_property
    def _newcomers(self) -> list[Candidate]:
        """The configs with a knob value that a finished search could not choose."""
        if not (self._finished and (known := self._finished.final.space) is not None):
            return []
        return [
            one
            for one in self._space.values()
            if any(value not in known.get(knob, ()) for knob, value in to_json(one.config).items())
        ]

    def _owed_to_newcomers(self) -> bool:
        """The sampler's rule for stopping was met before they came, so they get some trials regardless."""
        return bool(self._newcomers) and sum(one not in self._open for one in self._newcomers) < 8

    def _unexplored(self) -> dict[Candidate, None]:
        allowed = self._newcomers if self._finished else self._space.values()
        return dict.fromkeys(one for one in allowed if one not in self._times)

    def _stale_leaders(self) -> list[Candidate]:
        if not (self._options.leaders_only and self.job.standing):
            return []
        ranked = sorted(self.job.standing.final.finalists, key=lambda finalist: finalist.score_us)
        close = [one for one in ranked[:_LEADERS] if one.score_us < 1.1 * ranked[0].score_us]
        return [self._space[key] for one in close if (key := config_key(one.config)) in self._space]

    def _first_candidates(self) -> list[Candidate]:
        """The defenders, and the likeliest config in plain PyTorch, so that a winner is never behind it."""
        if self._finished:
            return []
        portable = next((one for one in self._space.values() if not one.binary), None)
        wanted = dict.fromkeys([*self.defenders(), *self._leaders, None if self._leaders else portable])
        unmeasured = [one for one in wanted if one and one in self._open]
        limit = self._options.trials
        return unmeasured[: max(0, limit - len(self._times))] if limit else unmeasured

    def _enqueue(self, candidates: Iterable[Candidate]) -> None:
        for one in candidates:
            if one in self._open:
                del self._open[one]
                self.waiting.append(one)
                self._pool.request(one.binary)

    def _failed(self, one: Candidate) -> bool:
        return one in self._times and self._times[one] is None

    def _learn(self, trial: Trial) -> None:
        if one := self._space.get(config_key(trial.config)):
            if trial.outcome != Outcome.OK or trial.problem == self.job.problem:
                self._times[one] = trial.time_us
            elif self._failed(one):  # It has passed since, at another problem.
                del self._times[one]

    @cached_property
    def _search(self) -> Search:
        """Made at first need, so that it can start from the buckets that this sweep has finished by then."""
        job, known = self.job, {*self._open, *self._times, *self.waiting}
        configs = [one.config for one in self._space.values() if one in known]
        stale = [trial for trial in job.trials if trial.provenance != self._provenance]
        return Search(
            configs,
            costs=[job.op.cost(config, job.problem, job.device) for config in configs],
            sampler=self._options.sampler,
            seed=self._options.seed,
            earlier=[(one.config, time) for one, time in self._times.items()],
            related=[_measurements(trials) for trials in (stale, *self.related) if trials],
        )

    def _searched_space(self) -> dict[str, list[Any]] | None:
        if self._leaders and self.job.standing:
            return self.job.standing.final.space
        if self._cut_short or (self._options.trials and self._open):
            return self._fresh.final.space if self._fresh else None
        space: dict[str, list[Any]] = {}
        for one in self._space.values():
            for knob, value in to_json(one.config).items():
                if value not in space.setdefault(knob, []):
                    space[knob].append(value)
        return space


def _measurements(trials: Sequence[Trial]) -> list[Measurement]:
    """Each config's latest result, among those that compare: of one code, at one problem."""
    last = next((trial for trial in reversed(trials) if trial.time_us), trials[-1])
    alike = [t for t in trials if t.provenance == last.provenance and (t.problem == last.problem or t.error)]
    return list({config_key(trial.config): (trial.config, trial.time_us) for trial in alike}.values())

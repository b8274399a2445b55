"""The tuning of one bucket, as a series of steps: trials, then a final, then a result.

It neither measures nor stores, and knows nothing of where the inputs come from. Its owner calls `advance`,
runs the step, and reports back through `record` or `finish`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tuner.measure.compiler import Binary, CompilePool
from tuner.measure.failures import Failure
from tuner.measure.protocol import Point, Timings
from tuner.runtime.resolution import consider
from tuner.runtime.snapshot import Snapshot
from tuner.search import final
from tuner.search.candidates import Candidate, TrialLog
from tuner.search.exploration import Exploration, KnobValues, knob_values
from tuner.search.jobs import History, Job, Measured, Options, Result, Status, commonest_cause, trial_of
from tuner.spec.config import Config, config_key
from tuner.spec.device import Device
from tuner.spec.problem import Problem
from tuner.spec.provenance import provenance
from tuner.spec.records import Final, Key, Outcome, Winner

BATCH = 4
"""How many configs are proposed at once where they need compiling."""
# Running out of time or memory may be the machine's doing, so neither unseats a winner by itself.
_DISPROOFS = (Outcome.WRONG_RESULT, Outcome.CRASH, Outcome.COMPILE_ERROR)


@dataclass(frozen=True)
class TrialStep:
    """Verify and time one candidate."""

    candidate: Candidate


@dataclass(frozen=True)
class FinalStep:
    """Time the finalists side by side."""

    finalists: Sequence[Candidate]
    incumbents: Sequence[int]
    """The positions of the finalists that win a tie, in order."""


class Tuning:
    """All of its state follows from the bucket's history, which is how an interrupted tuning resumes.

    The first of the `candidates` is the heuristic's choice, and `shipped` is the nearest shipped winner.
    `cost` estimates a config's time for the sampler. No final is held without the `defenders`.
    """

    def __init__(
        self,
        key: Key,
        problem: Problem,
        device: Device,
        candidates: Iterable[Candidate],
        options: Options,
        pool: CompilePool,
        history: History,
        shipped: Config | None = None,
        cost: Callable[[Config], float] | None = None,
        defenders: Iterable[Config] = (),
    ) -> None:
        self.key, self.problem, self.device, self._pool = key, problem, device, pool
        self.log = log = TrialLog(candidates, problem, history.trials)
        self.compiles = any(candidate.binary for candidate in log.candidates)
        self._stored = stored = history.standing
        self._fresh = stored if stored and stored.provenance in log.provenances else None
        """The stored winner, if it was measured on the present code."""
        self._standing, self._shipped = log.find(stored.config if stored else None), log.find(shipped)
        self._heuristic = log.candidates[0]
        self._defenders = list(filter(None, map(log.find, defenders)))
        self._leaders = final.leaders(log, stored.final) if stored and options.leaders_only else []
        holds = self._standing in self.incumbents()
        searched = self._fresh.final.space if self._fresh and holds and not options.reopens else None
        self.exploration = Exploration(log, options, pool, history.related, cost, searched)
        if searched is None:
            # The likeliest config in plain PyTorch gets a trial, so that a winner is never slower than it.
            portable = [one for one in log.candidates if not one.binary][:1]
            self.exploration.begin_with([*self.incumbents(), *(self._leaders or portable)])

    @property
    def searching(self) -> bool:
        """Whether `propose` would find configs that are worth a trial."""
        return not self._refreshing and self.exploration.active

    def incumbents(self) -> list[Candidate]:
        """The candidates that win a tie, in order."""
        holders = dict.fromkeys([self._standing, self._shipped, self._heuristic, *self._defenders])
        return [one for one in holders if one and not self.log.failed(one)]

    def propose(self, count: int) -> None:
        """Queue more trials than the next step needs, so that their kernels compile in the meantime."""
        self.exploration.propose(count)

    def interrupt(self) -> None:
        """Give up the remaining trials, and go on to the final."""
        if self.exploration.queue or self.searching:
            self.exploration.interrupted = True
        self.exploration.queue.clear()

    def advance(self) -> TrialStep | FinalStep | Measured | Result | None:
        """The step to run next, a compile that has failed, the result, or None while the pool compiles."""
        queue, pool = self.exploration.queue, self._pool
        while not queue and self.searching:
            self.propose(BATCH if self.compiles else 1)
        trials = [] if self._refreshing else list(queue)
        candidates = trials or self._finalists()
        if not candidates:
            return self._result_without_final()
        for one in candidates:
            pool.request(one.binary)
            if failure := pool.failure(one.binary):
                return self.record(one, failure)
        ready = [one for one in candidates if pool.finished(one.binary)]
        if trials:
            return TrialStep(ready[0]) if ready else None
        if ready == candidates:
            return FinalStep(ready, [ready.index(one) for one in self.incumbents()])
        return None

    def record(self, candidate: Candidate, outcome: float | Failure) -> Measured:
        """Note a candidate's time in microseconds, or its failure. A later outcome overrules an earlier."""
        trial = trial_of(candidate.config, self.problem, candidate.provenance, outcome)
        self.log.add(trial)
        self.exploration.measured(candidate, trial.time_us)
        return Measured(self.key, trial)

    def finish(self, step: FinalStep, points: Sequence[Point], timings: Timings) -> list[Measured | Result]:
        """A trial for each finalist that had none, and then the result."""
        records = final.evidence(step.finalists, timings)
        trials = [self.record(one, records[one].time_us) for one in records if one not in self.log.times]
        best, heuristic = step.finalists[timings.winner], records.get(self._heuristic)
        winner = Winner(
            key=self.key,
            config=records[best].config,
            provenance=best.provenance,
            time_us=records[best].time_us,
            heuristic_us=heuristic.time_us if heuristic else None,
            floor_us=self.device.floor_us(timings.work) if timings.work else None,
            final=Final(
                points=[{"problem": dict(problem), "scenario": scenario} for problem, scenario in points],
                finalists=sorted(records.values(), key=lambda record: record.score_us),
                trials=len(self.log.trials),
                space=self._searched_space(),
            ),
        )
        return [*trials, self._result(Status.CONFIRMED if best == self._standing else Status.TUNED, winner)]

    def fail(self, error: str, status: Status = Status.FAILED) -> Result:
        """The result of a tuning that cannot go on."""
        return self._result(status, error=error)

    @property
    def _refreshing(self) -> bool:
        """Whether a stale winner's leaders stand in for a search. Their final is their only trial."""
        return not all(map(self.log.failed, self._leaders))

    @property
    def _unchanged(self) -> bool:
        """Whether no trial is newer than the standing winner's final. An imported one may have no trials."""
        if not (self._fresh and self._standing):
            return False
        beaten = {self._standing, *(self.log.find(one.config) for one in self._fresh.final.finalists)}
        if not all(one in beaten or self.log.failed(one) for one in self._defenders):
            return False
        return not self.log.new_trials and self.log.resumed in (0, self._fresh.final.trials)

    def _finalists(self) -> list[Candidate]:
        queue = self.exploration.queue
        if self._unchanged or not (self.log.best_us or queue or (self._fresh and self._defenders)):
            return []
        return list(dict.fromkeys([*self.incumbents(), *queue, *final.challengers(self.log)]))

    def _searched_space(self) -> KnobValues | None:
        """The knob values that need no further search, which is stored with the winner."""
        if self._leaders and self._stored:
            return self._stored.final.space
        if not self.exploration.complete:
            return self._fresh.final.space if self._fresh else None
        return knob_values(self.log.candidates)

    def _result_without_final(self) -> Result:
        if self._unchanged:
            return self._result(Status.UNCHANGED, self._fresh)
        if self.exploration.interrupted:
            return self._result(Status.OUT_OF_TIME)
        latest = {config_key(trial.config): trial for trial in self.log.trials}
        return self.fail(f"every config that was tried failed: {commonest_cause(list(latest.values()))}")

    def _result(self, status: Status, winner: Winner | None = None, error: str | None = None) -> Result:
        new = self.log.new_trials
        failures = sum(trial.outcome != Outcome.OK for trial in new)
        return Result(
            key=self.key,
            problem=self.problem,
            status=status,
            winner=winner,
            trials=len(new),
            failures=failures,
            error=error,
            cause=commonest_cause(new) if failures else None,
            disproved=not winner and self._standing_disproved(),
        )

    def _standing_disproved(self) -> bool:
        own = [trial for trial in self.log.trials if self.log.find(trial.config) == self._standing]
        return bool(self._standing and own and own[-1].outcome in _DISPROOFS)


def tuning_for(job: Job, options: Options, pool: CompilePool) -> Tuning:
    """The tuning of an operator's bucket. Raises `InputError` if the bucket has no legal config."""
    op, problem, device, key = job.op, job.problem, job.device, job.key
    codes = {one.name: provenance(one) for one in op.implementations}
    candidates = [
        Candidate.of(config, codes[owner.name], Binary.of(op, config, problem, device), owner.is_fallback)
        for config in op.ranked(key.bucket, device)
        for owner in [op.implementation(config)]
    ]
    shipped = (one.config for one in consider(Snapshot(), op, key.bucket, device))
    return Tuning(
        key,
        problem,
        device,
        candidates,
        options,
        pool,
        job.history,
        shipped=next((config for config in shipped if config is not None), None),
        cost=lambda config: op.cost(config, problem, device),
        defenders=op.defenders(key.bucket, device),
    )

"""The configs that compete for a bucket, and what their trials have shown so far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from tuner.measure.compiler import Binary
from tuner.spec.config import Config, config_key
from tuner.spec.problem import Problem
from tuner.spec.records import Outcome, Provenance, Trial


@dataclass(frozen=True)
class Candidate:
    """A legal config, with the identity of the code that runs it and the binary that it needs, if any."""

    key: str
    config: Config = field(compare=False)
    provenance: Provenance = field(compare=False)
    binary: Binary | None = field(compare=False)
    is_fallback: bool = field(compare=False)

    @classmethod
    def of(
        cls, config: Config, provenance: Provenance, binary: Binary | None = None, is_fallback: bool = False
    ) -> Self:
        return cls(config_key(config), config, provenance, binary, is_fallback)


class TrialLog:
    """A bucket's candidates in the heuristic's order, and its trials: the stored ones, and then the new."""

    def __init__(self, candidates: Iterable[Candidate], problem: Problem, stored: Sequence[Trial]) -> None:
        self._by_key = {candidate.key: candidate for candidate in candidates}
        self._problem = problem
        self.candidates = list(self._by_key.values())
        self.provenances = {candidate.provenance for candidate in self.candidates}
        self.stale = [trial for trial in stored if trial.provenance not in self.provenances]
        """The trials of other code, which can only guide the sampler."""
        self.trials: list[Trial] = []
        """The trials of the present code."""
        self.times: dict[Candidate, float | None] = {}
        """Each measured candidate's time at the problem, or None if it failed anywhere in the bucket."""
        self._wrong_at: dict[Candidate, set[str]] = {}
        for trial in stored:
            if trial.provenance in self.provenances:
                self.add(trial)
            elif trial.problem != problem:  # At this problem, a new trial will tell.
                self._note_wrong(trial)
        self.resumed = len(self.trials)
        """How many of `trials` were stored before this tuning began."""

    @property
    def best_us(self) -> float | None:
        return min(filter(None, self.times.values()), default=None)

    @property
    def new_trials(self) -> list[Trial]:
        return self.trials[self.resumed :]

    def find(self, config: Config | None) -> Candidate | None:
        """The candidate for a config, as declared or as JSON data, if it is still legal."""
        return None if config is None else self._by_key.get(config_key(config))

    def failed(self, candidate: Candidate) -> bool:
        return candidate in self.times and self.times[candidate] is None

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        candidate = self.find(trial.config)
        if not candidate or candidate.provenance != trial.provenance:
            return
        if trial.outcome != Outcome.OK or trial.problem == self._problem:
            self.times[candidate] = trial.time_us
        elif self.failed(candidate):  # It has since passed at another problem, so it needs a new time.
            del self.times[candidate]
        self._note_wrong(trial)

    def _note_wrong(self, trial: Trial) -> None:
        """As in dispatch, a wrong result holds under any toolchain, until that very problem passes."""
        candidate = self.find(trial.config)
        if not candidate or candidate.provenance.source_hash != trial.provenance.source_hash:
            return
        problems = self._wrong_at.setdefault(candidate, set())
        if trial.outcome == Outcome.WRONG_RESULT:
            problems.add(config_key(trial.problem))
        elif problems and trial.outcome == Outcome.OK:
            problems.discard(config_key(trial.problem))
            if not problems and self.failed(candidate):
                del self.times[candidate]
        if problems:
            self.times[candidate] = None

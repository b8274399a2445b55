"""Runs a tuning's steps on a real call: each config from the same saved state, and checked by the others."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tuner.live import gpu
from tuner.live.call import Call
from tuner.live.outputs import Outputs
from tuner.live.signals import is_from_a_handler
from tuner.live.state import NoCopiesError, SavedState, needing_memory
from tuner.live.turns import HostTurn
from tuner.live.vote import Verdict, Vote
from tuner.measure.clock import Clock, synchronize
from tuner.measure.compiler import CompilePool
from tuner.measure.failures import Failure
from tuner.measure.timing import time_final, time_trial
from tuner.measure.worker import wait
from tuner.search.candidates import Candidate
from tuner.search.jobs import Result
from tuner.search.tuning import FinalStep, TrialStep, Tuning
from tuner.spec.config import to_json
from tuner.spec.device import Work
from tuner.spec.keys import key_to_json
from tuner.spec.records import Outcome, Trial

# A fault that shows one run in ten gets through this many runs one time in 850. A slow kernel gets fewer.
_MOST_REPEATS, _FEWEST_REPEATS = 64, 2
_REPEAT_S = {"cuda": 0.05, "cpu": 0.2}
_FEWEST_ARBITERS = 32
# Given this as its work, a final does not wait for steady power, which would take seconds for each kernel.
_NO_ARITHMETIC = Work(bytes=1)


class Trials:
    """With no `state`, nothing is restored but by the call itself, and nothing is verified."""

    def __init__(
        self, call: Call, state: SavedState | None, tuning: Tuning, pool: CompilePool, turn: HostTurn
    ) -> None:
        self._call, self._state, self._tuning, self._pool, self._turn = call, state, tuning, pool, turn
        self._clock = Clock(call.where)
        self._vote = Vote(Outputs(state, call.precisions), call.scratch) if state else None
        self._checked: set[Candidate] = set()
        self._host_s = 0.0
        """A running mean of the time that the host takes to queue one run."""
        self._widened = False
        """Whether further configs have been run to settle a dispute, which is done only once."""
        self.verdict = Verdict(wrong={}, agreed=[], disputed=[])

    @property
    def voted(self) -> bool:
        return bool(self._checked)

    @property
    def is_blank(self) -> bool:
        return self._vote is not None and self._vote.is_blank()

    def run(self) -> Result:
        tuning, pool = self._tuning, self._pool
        while True:
            self._turn.show_progress()
            pool.poll()
            while pool.needs_work and len(tuning.exploration.queue) <= len(pool.workers) and tuning.searching:
                tuning.propose(1)
            step = tuning.advance()
            if step is None:
                wait(pool.workers)
            elif isinstance(step, TrialStep):
                self._trial(step.candidate)
            elif isinstance(step, FinalStep):
                step = self._final(step)
            if isinstance(step, Result):
                return step

    def to_store(self) -> list[Trial]:
        """The last new trial of each config. One whose accusers have since lost their majority has none."""
        latest = {self._tuning.log.find(trial.config): trial for trial in self._tuning.log.new_trials}
        return [
            trial
            for one, trial in latest.items()
            if one and (trial.outcome != Outcome.WRONG_RESULT or one.key in self.verdict.wrong)
        ]

    def _trial(self, candidate: Candidate) -> None:
        with self._blaming(candidate):
            self._cast_vote(candidate)
            timed = partial(self._timed_run, candidate)
            time_us = time_trial(self._clock, timed, self._tuning.log.best_us, self._before)
            self._tuning.record(candidate, time_us)

    def _final(self, step: FinalStep) -> Result | None:
        """The result, or None if a finalist has dropped out."""
        log = self._tuning.log
        self._gather_votes(step.finalists)
        if self._convict() or any(map(log.failed, step.finalists)):
            return None
        for one in step.finalists if self._call.forgets_builds else ():
            self._before()
            self._call.run(one.config)
        calls = [[partial(self._timed_run, one)] for one in step.finalists]
        progress = self._turn.show_progress
        timings = time_final(
            self._clock, calls, [self._before], step.incumbents, _NO_ARITHMETIC, lambda _: progress()
        )
        winner = step.finalists[timings.winner]
        if self._vote:
            with self._blaming(winner):
                self._repeat(winner, self._vote, min(timings.samples[timings.winner][0]) / 1e6)
        if self._convict() or log.failed(winner):
            return None
        result = self._tuning.finish(step, [(self._tuning.problem, "live")], replace(timings, work=None))[-1]
        assert isinstance(result, Result)
        return result

    def _gather_votes(self, finalists: Sequence[Candidate]) -> None:
        """Make sure that the voters stand for the whole space, though not all of them get a trial."""
        log = self._tuning.log
        # Configs that were timed in an earlier run vote too, so that a few new ones cannot outvote them.
        earlier = [one for one, time_us in log.times.items() if time_us and one not in self._checked]
        self._call_to_vote([*finalists, *earlier[: len(self._checked) + 2]])
        if self._vote and not self._widened:
            verdict = self._vote.verdict()
            # The sampler favours fast configs, and wrong ones tend to be fast. So others settle a dispute.
            if verdict.wrong or (verdict.disputed and not verdict.agreed):
                rest = [one for one in log.candidates if one not in self._checked and not log.failed(one)]
                count = min(len(rest), max(_FEWEST_ARBITERS, 2 * len(self._checked)))
                self._call_to_vote(random.Random(0).sample(rest, count))
                self._widened = True

    def _call_to_vote(self, candidates: Sequence[Candidate]) -> None:
        """Compile these configs, and run once those that have not voted yet."""
        for candidate in candidates:
            self._pool.request(candidate.binary)
        for candidate in candidates:
            self._turn.show_progress()
            if candidate not in self._checked and not self._pool.finish(candidate.binary):
                with self._blaming(candidate):
                    self._cast_vote(candidate)

    def _convict(self) -> bool:
        """Record the configs that disagree with the majority, and say whether any is new."""
        log, self.verdict = self._tuning.log, self._vote.verdict() if self._vote else self.verdict
        convicted = [one for one in log.candidates if one.key in self.verdict.wrong and not log.failed(one)]
        for one in convicted:
            self._tuning.record(one, Failure(Outcome.WRONG_RESULT, self.verdict.wrong[one.key]))
        return bool(convicted)

    def _cast_vote(self, candidate: Candidate) -> None:
        if self._vote:
            self._call.rehearse(partial(self._outputs, candidate))
            outputs = self._outputs(candidate)
            with needing_memory():
                self._vote.cast(candidate.key, outputs)
        else:  # The first run loads the kernel, and must not be timed.
            self._call.prepare()
            self._call.run(candidate.config)
        self._checked.add(candidate)

    def _repeat(self, winner: Candidate, vote: Vote, run_s: float) -> None:
        """Run the winner again and again. A result that differs from its first becomes its vote."""
        # The time that this thread waits for a core does not count, or a busy host would check less.
        # A build does, though it may be another process's work.
        now = time.monotonic if self._call.forgets_builds else time.thread_time
        allowed_s, start = _REPEAT_S[self._call.where.type], now()
        for count in range(_MOST_REPEATS):
            if count >= _FEWEST_REPEATS and max(now() - start, count * run_s) > allowed_s:
                return
            outputs = self._outputs(winner)
            with needing_memory():
                if not vote.repeats(winner.key, outputs):
                    return vote.cast(winner.key, outputs)

    def _outputs(self, candidate: Candidate) -> dict[str, Any]:
        """What one run from the saved state writes to each argument, and what it returns."""
        state, vote, outputs = self._state, self._vote, dict[str, Any]()
        assert state and vote

        def inspect(returned: Any) -> None:
            synchronize(self._call.where)  # It may write on another stream, or to the host's memory.
            with needing_memory():
                outputs.update(vote.outputs.read(returned))

        def run() -> None:
            self._call.prepare()
            self._call.run(candidate.config, inspect)

        state.watch_margins()
        try:
            run()
        finally:
            grown = state.claim_margins(run)
        if grown:
            state.watch_margins()
            run()
        return outputs

    def _before(self) -> None:
        if self._state:
            self._state.restore_written()
        self._call.prepare()
        gpu.hold(self._call.where, self._host_s)

    def _timed_run(self, candidate: Candidate) -> None:
        start = time.perf_counter()
        self._call.run(candidate.config)
        self._host_s += (time.perf_counter() - start - self._host_s) / 2

    @contextmanager
    def _blaming(self, candidate: Candidate) -> Iterator[None]:
        """Blames this config for an error inside. If the process dies, the next one reads the turn's note."""
        self._turn.note({"key": key_to_json(self._call.key), "config": to_json(candidate.config)})
        try:
            yield
            synchronize(self._call.where)
        except NoCopiesError:
            raise
        except Exception as error:
            if is_from_a_handler(error):
                raise
            failure, fatal = Failure.of_exception(error, None), not gpu.is_usable(self._call.where)
            # A crash bars a config for good, so any other error counts as one of compiling.
            if failure.outcome != Outcome.OUT_OF_MEMORY:
                failure = replace(failure, outcome=Outcome.CRASH if fatal else Outcome.COMPILE_ERROR)
            self._tuning.record(candidate, failure)
            if self._vote:
                self._vote.withdraw(candidate.key)
            if fatal:
                raise
        finally:
            self._turn.note(None)

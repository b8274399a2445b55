"""Tunes a call that has no winner: takes the turn, runs the trials, and keeps the result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tuner.live import gpu, known, pool, report, turns, warm_up
from tuner.live.call import Call, LiveChoice
from tuner.live.evidence import covers, evidence_now
from tuner.live.ledger import Ledger
from tuner.live.state import NoCopiesError, SavedState, needing_memory
from tuner.live.trials import Trials
from tuner.measure import memory
from tuner.measure.clock import synchronize
from tuner.measure.compiler import CompilePool
from tuner.measure.failures import headline
from tuner.search.candidates import Candidate
from tuner.search.jobs import History, Options, Status
from tuner.search.tuning import Tuning
from tuner.spec.config import config_key
from tuner.spec.errors import TunerError
from tuner.spec.evidence import Evidence
from tuner.spec.labels import fields_text
from tuner.spec.provenance import provenance
from tuner.spec.records import Outcome, Winner

# A key whose sizes are close to those of a fully searched one gets only this many trials.
_TRIALS_BESIDE_A_NEIGHBOUR = 6
_MOST_NEW_CONFIGS = 32


def tune(call: Call, likeliest: str | None) -> LiveChoice | None:
    """The winner, or None where there can be none. The call's arguments are as they were."""
    # Earlier work may wait for another rank, so it must end before any turn is taken. And if it has failed,
    # no config is to blame.
    synchronize(call.where)
    with turns.in_process() as mine:
        if not mine:
            return _untuned(call, "another thread's tuning has stalled")
        with turns.HostTurn(call.kernel_digest) as turn, Ledger(call) as ledger:
            ledger.blame(turn.interrupted)
            turn.note(None)
            history = ledger.history()
            if (winner := history.standing) and _answers(winner, call):  # Another rank has just stored it.
                return _choice(winner, stored=True)
            try:
                with _apart_from_the_program(call):
                    return _Miss(call, turn, ledger, history, likeliest).tune()
            except (NoCopiesError, TunerError, torch.OutOfMemoryError) as error:
                return _untuned(call, headline(str(error)))


def _answers(winner: Winner, call: Call) -> bool:
    """Whether it is of this code, has not failed since, and has no more to learn from this call."""
    return (
        winner.provenance == provenance(call.op)
        and config_key(winner.config) in known.usable(call)
        and covers(Evidence.read(winner.live), call)
    )


def _choice(winner: Winner, stored: bool) -> LiveChoice:
    blanks = Evidence.read(winner.live).blanks
    return LiveChoice([config_key(winner.config)], winner.time_us, stored=stored, blanks=blanks)


def _untuned(call: Call, reason: str) -> LiveChoice | None:
    report.current().remark("untuned", call.key, reason)
    return None


@contextmanager
def _apart_from_the_program(call: Call) -> Iterator[None]:
    """Trials leave no trace in autograd, nor in modes that record operations, as checkpointing does."""
    try:
        with gpu.borrowed(call.where), torch.no_grad(), _disable_current_modes():
            yield
    finally:
        with suppress(RuntimeError):  # A trial has made the GPU unusable, and its error is on the way.
            memory.release_idle(call.where)


class _Miss:
    def __init__(
        self, call: Call, turn: turns.HostTurn, ledger: Ledger, history: History, likeliest: str | None
    ) -> None:
        self._call, self._turn, self._ledger, self._history = call, turn, ledger, history
        self._likeliest = call.op.by_key.get(likeliest or "")
        standing = history.standing
        fresh = standing and standing.provenance == provenance(call.op)
        self._earlier = Evidence.read(standing.live) if standing and fresh else None
        if self._earlier and warm_up.has_values(call.arguments, self._earlier.blanks):
            self._history = History(related=history.related)  # A warm-up's trials have shown nothing.

    def tune(self) -> LiveChoice | None:
        """With copies of the arguments, or else unverified, if the call can undo its own runs."""
        try:
            with needing_memory():
                return self._search(_saved_state(self._call))
        except NoCopiesError as error:
            if not self._call.restores_itself:
                raise
            reason = str(error)
        self._call.go_without_copies()
        return self._search(state=None, unverified=reason)

    def _search(self, state: SavedState | None, unverified: str = "") -> LiveChoice | None:
        with ExitStack() as stack:
            if state:
                stack.callback(_restore, state, self._call)
            tuning, compile_pool = self._tuning()
            stack.callback(compile_pool.keep_only, set())
            trials = Trials(self._call, state, tuning, compile_pool, self._turn)
            try:
                result = trials.run()
            except BaseException:
                self._ledger.keep([one for one in trials.to_store() if one.outcome == Outcome.CRASH])
                raise
        if not result.winner:  # The arguments may be at fault, so this says nothing of the configs.
            return _untuned(self._call, result.error or "no config ran")
        evidence = self._evidence(trials, state, result.winner, unverified)
        winner = replace(result.winner, live=evidence.to_json())
        self._ledger.keep(trials.to_store(), replace(result, status=Status.TUNED, winner=winner))
        return _choice(winner, stored=False)

    def _tuning(self) -> tuple[Tuning, CompilePool]:
        call, code = self._call, provenance(self._call.op)
        configs = {key: call.op.by_key[key] for key in known.usable(call)}
        candidates = [Candidate.of(config, code, call.binary(config)) for config in configs.values()]
        compile_pool = pool.started() if any(one.binary for one in candidates) else None
        if compile_pool is None:
            # The tuning needs a pool all the same. With no binaries, this one never starts a worker.
            compile_pool = CompilePool(timeout=0, size=1)
            candidates = [replace(one, binary=None) for one in candidates]
        options = Options(trials=_TRIALS_BESIDE_A_NEIGHBOUR if self._ledger.has_close_neighbour else None)
        problem = call.key.bucket.upper
        tuning = Tuning(
            call.key, problem, call.device, candidates, options, compile_pool, self._history, self._likeliest
        )
        if self._earlier:
            added = self._earlier.unmet(call.config_digests)[:_MOST_NEW_CONFIGS]
            tuning.exploration.begin_with(one for one in candidates if one.key in added)
        return tuning, compile_pool

    def _evidence(self, trials: Trials, state: SavedState | None, winner: Winner, remark: str) -> Evidence:
        """What to store with the winner. It also goes into the report."""
        call, verdict, summary = self._call, trials.verdict, report.current()
        for key, how in verdict.wrong.items():
            summary.remark("wrong", call.key, f"{fields_text(call.op.by_key[key])}: {how}")
        blankness, blanks = self._warm_up(trials, state) if state else ("", [])
        verified = bool(verdict.agreed) and not blankness
        if self._earlier and not trials.voted:  # Nothing was left to try.
            verified, remark, blanks = self._earlier.verified, self._earlier.remark, self._earlier.blanks
        elif verdict.disputed:
            remark = f"its configs do not agree on {', '.join(verdict.disputed)}"
        elif verdict.agreed and not verified:
            remark = blankness
        elif not verified:
            remark = remark or "no two configs were seen to write anything"
        if not verified:
            summary.remark("unverified", call.key, remark)
        met = {*call.config_digests.values(), *(self._earlier.configs if self._earlier else ())}
        launches = call.launches(call.op.by_key[config_key(winner.config)])
        return evidence_now(verified, remark, met, launches, blanks)

    def _warm_up(self, trials: Trials, state: SavedState) -> tuple[str, list[str]]:
        """If the call was a warm-up: what shows it, and the inputs in which later calls may have values."""
        arguments, verdict = self._call.arguments, trials.verdict
        if trials.is_blank and (verdict.agreed or not verdict.disputed):
            sign = "its results were all zero or NaN"
        elif warm_up.are_mostly_blank(arguments, state.written):
            sign = "most of its inputs were zero or NaN"
        else:
            return "", []
        blanks = warm_up.blank_inputs(arguments, state.written)
        # The list only shrinks, so that the tunings come to an end.
        earlier = (self._earlier and self._earlier.blanks) or blanks
        return sign, [one for one in blanks if one in earlier]


def _saved_state(call: Call) -> SavedState:
    try:
        with needing_memory():
            return SavedState(call.arguments, call.where)
    except (RuntimeError, TypeError, ValueError) as error:  # Some kinds of tensor hide their memory.
        raise NoCopiesError(f"its arguments cannot be copied ({headline(str(error))})") from None


def _restore(state: SavedState, call: Call) -> None:
    if gpu.is_usable(call.where):
        state.restore_all()
        call.finish()

"""The functions that a measuring worker runs. Each failure is blamed on the candidate that was running."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import torch

from tuner.measure import child, timing
from tuner.measure.clock import STEADY_S, Call
from tuner.measure.failures import Blame, BuildError, WrongResultError
from tuner.measure.protocol import Point, Subject, Timings
from tuner.measure.rig import Rig, rig_for
from tuner.measure.verify import Verifier
from tuner.runtime.devices import describe
from tuner.runtime.kernel_cache import build
from tuner.spec.config import Config
from tuner.spec.device import Device

T = TypeVar("T")
# A fault that shows one run in ten gets through this many runs one time in 850.
_REPEATS = 64
# So many of those runs share one deadline.
_REPEATS_IN_A_STAGE = 8
_MOST_ATTEMPTS = 3
# `compare` adds rounds until this many seconds are used, as short calls vary the most and cost the least.
_COMPARE_S, _MOST_ROUNDS = 0.25, 1000


def devices() -> dict[str, tuple[Device, bool]]:
    """Every device by its PyTorch name, with whether it looks idle."""
    found = {"cpu": (describe(torch.device("cpu")), True)}
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        idle = True
        if count > 1:
            with suppress(Exception):  # A MIG slice reports no load. The clock still notices one.
                idle = torch.cuda.utilization(index) < 10
        found[f"cuda:{index}"] = describe(torch.device("cuda", index)), idle
    return found


def prepare(subject: Subject) -> None:
    """Make the inputs and the reference ahead of the first trial."""
    rig_for(subject.where).verifier(subject.op, subject.timed_points[0])


def trial(subject: Subject, config: Config, best_us: float | None) -> float:
    """Verify one config and return its time. `best_us` is the best time in the bucket so far."""
    rig, point = rig_for(subject.where), subject.timed_points[0]
    verifier = rig.verifier(subject.op, point)
    candidate = _Launch(subject, config, index=0, best_us=best_us)
    call = candidate.checked(verifier, point)

    def measure() -> float:
        candidate.enter("timing", point)
        time_us = timing.time_trial(rig.clock, call, best_us, verifier.restore)
        verifier.check_untouched()
        return time_us

    return _undisturbed(rig, measure, within_s=0.3)


def final(subject: Subject, configs: Sequence[Config], incumbents: Sequence[int], prove_all: bool) -> Timings:
    """Race the configs, and prove the winner.

    With `prove_all`, each config first runs repeatedly by itself, to find the one that fails at times.
    """
    timed = subject.timed_points
    candidates = [_Launch(subject, config, index) for index, config in enumerate(configs)]
    timings = _race(subject, candidates, incumbents, prove_all)
    # The race's cases are idle by now, so the next ones can take their memory.
    if not subject.op.implementation(configs[timings.winner]).space_tested:
        candidates[timings.winner].check_again(timed[0])
    untimed = timed[len(timings.samples[0]) :]
    for point in (*untimed, *subject.checked_points):
        candidates[timings.winner].check_once(point)
    rig_for(subject.where).release(subject.op, timed)
    return timings


def _race(
    subject: Subject, candidates: Sequence["_Launch"], incumbents: Sequence[int], prove_all: bool
) -> Timings:
    """Time the candidates at as many of the timed points as fit into memory, and repeat the winner."""
    rig = rig_for(subject.where)
    verifiers = rig.verifiers(subject.op, subject.timed_points)
    points = subject.timed_points[: len(verifiers)]
    calls = [[one.verified(*pair) for pair in zip(verifiers, points, strict=True)] for one in candidates]
    for candidate in candidates if prove_all else ():
        for timed in zip(verifiers, calls[candidate.index], points, strict=True):
            candidate.repeat(*timed)

    def measure() -> Timings:
        return timing.time_final(
            rig.clock,
            calls,
            [verifier.restore for verifier in verifiers],
            incumbents,
            verifiers[0].case.work,
            on_batch=lambda contenders: child.enter("finals", subject.timeout * contenders),
        )

    timings = _undisturbed(rig, measure)
    for verifier in verifiers:
        verifier.check_untouched()
    candidates[timings.winner].repeat(verifiers[0], calls[timings.winner][0], points[0])
    return timings


def has_baseline(subject: Subject) -> bool:
    return subject.op.baseline(subject.problem, rig_for(subject.where).device) is not None


def compare(subject: Subject, configs: Sequence[Config | None], rounds: int) -> Timings:
    """Verify the configs and time them side by side for at least `rounds`. None stands for the baseline."""
    rig, point = rig_for(subject.where), subject.timed_points[0]
    verifier = rig.verifier(subject.op, point)
    calls = {i: _Launch(subject, config, i).verified(verifier, point) for i, config in enumerate(configs)}

    def measure() -> dict[int, list[float]]:
        child.enter("timing", subject.timeout * len(calls) * rounds)
        warm_s = STEADY_S if timing.meets_power_limit(rig.clock, verifier.case.work) else 0.0
        affordable = int(_COMPARE_S / rig.clock.warm(calls, warm_s, verifier.restore))
        return rig.clock.rounds(calls, max(rounds, min(affordable, _MOST_ROUNDS)), verifier.restore)

    return Timings([[times] for times in _undisturbed(rig, measure).values()], verifier.case.work)


class _Launch:
    """A config's own launch. Nothing here goes through dispatch, so no fallback can run in its place."""

    def __init__(self, subject: Subject, config: Config | None, index: int, best_us: float | None = None):
        self.index, self._subject, self._rig = index, subject, rig_for(subject.where)
        self._timeout, self._returns = subject.timeout, config is None
        op, problem, device = subject.op, subject.problem, self._rig.device
        self.enter("loading", subject.timed_points[0])
        try:
            launch = op.baseline(problem, device) if config is None else build(op, config, problem, device)
        except Exception as error:
            raise BuildError from error
        assert launch
        self._launch = launch
        if best_us and config is not None and op.kernel(config, problem, device):
            # With nothing left to compile, a run of 5 s and a thousand times the best time is a hang.
            self._timeout = min(subject.timeout, 5 + 1000 * best_us / 1e6)

    def enter(self, stage: str, point: Point) -> None:
        child.enter(stage, self._timeout, Blame(self.index, point[0]))

    def checked(self, verifier: Verifier, point: Point) -> Call:
        """The call as it is timed, once that very form has given the right result."""
        self.enter("verifying", point)
        verifier.restore()
        call = self._rig.clock.capture(verifier.case.call(self._launch))
        verifier.check_results(call, returns=self._returns)
        return call

    def verified(self, verifier: Verifier, point: Point) -> Call:
        """`checked`, and known to have touched nothing else, as it must be before another candidate runs."""
        call = self.checked(verifier, point)
        verifier.check_untouched()
        return call

    def check_once(self, point: Point) -> None:
        """Verify a point that is not timed, and drop its case."""
        verifier = self._rig.verifier(self._subject.op, point)
        self._rig.release(self._subject.op, [point])
        self.enter("proving", point)
        verifier.check(verifier.case.call(self._launch))

    def check_again(self, point: Point) -> None:
        """Verify the point of the last call on other values.

        All cases draw the same ones, so a launch that keeps an input, such as its packed weights, has been
        right so far, and the fastest.
        """
        verifier = self._rig.redrawn(self._subject.op, point)
        self.enter("proving", point)
        try:
            verifier.check(verifier.case.call(self._launch))
        except WrongResultError as error:
            raise type(error)(f"called again with other values, {error}") from error

    def repeat(self, verifier: Verifier, call: Call, point: Point) -> None:
        for _ in range(_REPEATS // _REPEATS_IN_A_STAGE):
            self.enter("proving", point)
            verifier.check_results(call, repeats=_REPEATS_IN_A_STAGE)
        verifier.check_untouched()


def _undisturbed(rig: Rig, measure: Callable[[], T], within_s: float = 0.0) -> T:
    """Measure until the device was quiet both before and after."""
    for _ in range(_MOST_ATTEMPTS):
        rig.await_quiet(within_s=1.0)
        result = measure()
        if rig.was_quiet(within_s):
            return result
    raise rig.busy_error()

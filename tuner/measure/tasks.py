"""The functions that a measuring worker runs. Each failure is laid on the candidate that was running."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median
from typing import TypeVar

import torch

from tuner.measure import child, race
from tuner.measure.clock import SETTLED_S, STEADY_S, Call
from tuner.measure.failures import Blame, BuildError
from tuner.measure.protocol import Point, Subject, Timings
from tuner.measure.rig import Rig, rig_for
from tuner.measure.verify import Verifier
from tuner.runtime.devices import describe
from tuner.runtime.kernel_cache import build
from tuner.spec.config import Config
from tuner.spec.device import Device, Work

T = TypeVar("T")
# A fault that shows one run in ten gets through this many runs one time in 850.
_REPEATS = 64
_TRIAL_US, _TRIAL_RUNS = 8000, 15
# From this many operations for each byte on, a GPU meets its power limit.
_HOT_INTENSITY = 150
# At that limit its clock swings, and it takes more rounds to see through that.
_FINAL_S, _HOT_FINAL_S = 0.3, 1.2
# Short calls vary the most, and their rounds cost the least.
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
    """Verify one config and return its time. The further it is behind `best_us`, the fewer runs it gets."""
    rig, point = rig_for(subject.where), subject.timed_points[0]
    verifier = rig.verifier(subject.op, point)
    candidate = _Candidate(subject, config, 0, best_us)
    call = candidate.checked(verifier, point)

    def measure() -> float:
        candidate.enter("timing", point)
        samples = rig.clock.samples([call], verifier.restore)
        if samples[0] < max(_TRIAL_US / 2, 3 * (best_us or samples[0])):
            samples += rig.clock.samples([call] * 2, verifier.restore)
        if best_us is None or min(samples) < 1.2 * best_us:
            runs = min(_TRIAL_RUNS, int(_TRIAL_US / min(samples))) - len(samples)
            samples += rig.clock.samples([call] * runs, verifier.restore)
        verifier.check_untouched()
        return median(samples)

    return _undisturbed(rig, measure, within_s=0.3)


def final(subject: Subject, configs: Sequence[Config], defenders: Sequence[int], wary: bool) -> Timings:
    """Race the configs, and prove the winner. A `wary` final first repeats each, to find a culprit."""
    rig, points = rig_for(subject.where), subject.timed_points
    verifiers = [rig.verifier(subject.op, point) for point in points]
    candidates = [_Candidate(subject, config, index) for index, config in enumerate(configs)]
    calls = [[one.verified(*pair) for pair in zip(verifiers, points, strict=True)] for one in candidates]
    for candidate in candidates if wary else ():
        for timed in zip(verifiers, calls[candidate.index], points, strict=True):
            candidate.repeat(*timed)

    def play(alive: Sequence[int], rounds: int) -> dict[int, race.Samples]:
        child.enter("finals", subject.timeout * len(alive))
        samples = [
            rig.clock.rounds({one: calls[one][at] for one in alive}, rounds, verifier.restore)
            for at, verifier in enumerate(verifiers)
        ]
        return {one: [times[one] for times in samples] for one in alive}

    work = verifiers[0].case.work
    margin = 0.03 if rig.device.is_cpu else 0.004
    warm_s, longest_s = (SETTLED_S, _HOT_FINAL_S) if _is_hot(rig, work) else (0.0, _FINAL_S)
    winner, samples = _undisturbed(
        rig, lambda: race.race(play, len(configs), defenders, margin, warm_s, longest_s)
    )
    for verifier in verifiers:
        verifier.check_untouched()
    candidates[winner].check_edges()
    candidates[winner].repeat(verifiers[0], calls[winner][0], points[0])
    rig.release(subject.op, points)
    return Timings([samples[index] for index in range(len(configs))], work, winner)


def has_baseline(subject: Subject) -> bool:
    return subject.op.baseline(subject.problem, rig_for(subject.where).device) is not None


def compare(subject: Subject, configs: Sequence[Config | None], rounds: int) -> Timings:
    """Verify the configs and time them side by side for at least `rounds`. None stands for the baseline."""
    rig, point = rig_for(subject.where), subject.timed_points[0]
    verifier = rig.verifier(subject.op, point)
    calls = {i: _Candidate(subject, config, i).verified(verifier, point) for i, config in enumerate(configs)}

    def measure() -> dict[int, list[float]]:
        child.enter("timing", subject.timeout * len(calls) * rounds)
        warm_s = STEADY_S if _is_hot(rig, verifier.case.work) else 0.0
        affordable = int(_COMPARE_S / rig.clock.warm(calls, warm_s, verifier.restore))
        return rig.clock.rounds(calls, max(rounds, min(affordable, _MOST_ROUNDS)), verifier.restore)

    return Timings([[times] for times in _undisturbed(rig, measure).values()], verifier.case.work)


class _Candidate:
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
            # With nothing left to compile, a run this long is a hang.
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

    def check_edges(self) -> None:
        for point in self._subject.checked_points:
            edge = self._rig.verifier(self._subject.op, point, keep=False)
            self.enter("proving", point)
            edge.check(edge.case.call(self._launch))

    def repeat(self, verifier: Verifier, call: Call, point: Point) -> None:
        for _ in range(_REPEATS // 8):
            self.enter("proving", point)
            verifier.check_results(call, repeats=8)
        verifier.check_untouched()


def _undisturbed(rig: Rig, measure: Callable[[], T], within_s: float = 0.0) -> T:
    """Measure until the device was quiet both before and after."""
    for _ in range(3):
        rig.await_quiet(within_s=1.0)
        result = measure()
        if rig.was_quiet(within_s):
            return result
    raise rig.busy_error()


def _is_hot(rig: Rig, work: Work | None) -> bool:
    return not rig.device.is_cpu and (work is None or work.flops > _HOT_INTENSITY * work.bytes)

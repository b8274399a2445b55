"""What a worker keeps for one device between requests: its clock, and the cases that it has made."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

import torch

from tuner.measure import child, memory
from tuner.measure.clock import Clock
from tuner.measure.failures import DeviceBusyError
from tuner.measure.nested import tensors_in
from tuner.measure.protocol import Point
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.measure.worker import SETUP_S
from tuner.runtime.devices import describe
from tuner.spec.operator import Operator

_QUIET_ATTEMPTS = 4
# All cases and their references get this multiple of the largest case's tensors, and so many bytes more.
# As many bytes again are left for the candidates, the comparison and the clock.
_MEMORY_FACTOR, _EXTRA_BYTES = 1.5, 2 << 30


class _NoRoomError(Exception):
    """A case does not fit beside those that are in use."""


class Rig:
    def __init__(self, where: str) -> None:
        self.where = torch.device(where)
        if self.where.type == "cuda":
            torch.cuda.set_device(self.where)
        self.device = describe(self.where)
        self.clock = Clock(self.where)
        self._tensors = SeededTensors(self.where, on_request=self._reserve)
        self._verifiers: OrderedDict[object, Verifier] = OrderedDict()
        """The cases that are kept, the least recently used first."""
        self._in_use: list[Verifier] = []
        self._largest_case = 0
        self._requested_bytes = self._allocated_bytes = 0
        """What the case that is being made has asked for so far, and how much of that is new memory."""
        self._quiet_at = 0.0

    def verifier(self, op: Operator, point: Point) -> Verifier:
        """The point's case and reference. Recent ones are kept, as far as there is room."""
        key = _key(op, point)
        if key not in self._verifiers:
            self._verifiers[key] = self._make(op, point, self._tensors)
        self._verifiers.move_to_end(key)
        return self._verifiers[key]

    def verifiers(self, op: Operator, points: Iterable[Point]) -> list[Verifier]:
        """Those of the first point, and of as many of the next as fit into memory beside it."""
        with suppress(_NoRoomError):
            try:
                for point in points:
                    self._in_use.append(self.verifier(op, point))
            finally:
                fitting, self._in_use = self._in_use, []
        return fitting

    def redrawn(self, op: Operator, point: Point) -> Verifier:
        """The point's case with other values, which is not kept."""
        return self._make(op, point, SeededTensors(self.where, 0, self._reserve, seed=1))

    def release(self, op: Operator, points: Iterable[Point]) -> None:
        """Drop cases that have served, so that the next ones reuse their memory."""
        for point in points:
            self._verifiers.pop(_key(op, point), None)

    def was_quiet(self, within_s: float = 0.0) -> bool:
        """Whether no other process loads the device, trusting a probe that is no older than `within_s`."""
        if time.monotonic() - self._quiet_at > within_s:
            child.enter("timing", SETUP_S)
            if self.clock.contended():
                self._quiet_at = 0.0
                return False
            self._quiet_at = time.monotonic()
        return True

    def await_quiet(self, within_s: float) -> None:
        """Let a brief load pass, and raise `DeviceBusyError` for one that lasts."""
        for _ in range(_QUIET_ATTEMPTS):
            if self.was_quiet(within_s):
                return
            time.sleep(0.5)
        raise self.busy_error()

    def busy_error(self) -> DeviceBusyError:
        return DeviceBusyError(
            f"another process is loading {self.where}, so its timings mean nothing and were not kept: "
            "run this again when the GPU is idle, or choose another with --device"
        )

    def _make(self, op: Operator, point: Point, tensors: SeededTensors) -> Verifier:
        problem, scenario = point
        child.enter("making inputs", SETUP_S)
        self._requested_bytes = self._allocated_bytes = 0
        case = op.case(problem, scenario, tensors)
        sizes = memory.buffer_sizes(tensors_in(case.args).values())
        self._largest_case = max(self._largest_case, sum(sizes.values()))
        # A float32 reference of a 16-bit output is twice its size, and computing it takes as much again.
        outputs = tensors_in([case.args[name] for name in case.outputs] or case.args)
        self._make_room(4 * sum(memory.buffer_sizes(outputs.values()).values()), sizes)
        verifier = Verifier(op, problem, case)
        if not self._make_room(0, verifier.buffer_sizes):
            if self._in_use:
                raise _NoRoomError
            verifier.offload()
        return verifier

    def _reserve(self, size: int, is_new: bool) -> None:
        """Make room for the next tensor of the case that is being made."""
        self._requested_bytes += size
        self._largest_case = max(self._largest_case, self._requested_bytes)
        if is_new:
            self._allocated_bytes += size
            if not self._make_room(self._allocated_bytes, {}) and self._in_use:
                raise _NoRoomError

    def _make_room(self, size: int, buffers: Mapping[int, int]) -> bool:
        """Drop idle cases until these buffers and `size` more bytes fit, and say whether they do."""
        limit = _MEMORY_FACTOR * self._largest_case + _EXTRA_BYTES - size

        def fits() -> bool:
            kept = {at: n for one in self._verifiers.values() for at, n in one.buffer_sizes.items()}
            return sum({**kept, **buffers}.values()) <= limit

        idle = [key for key, one in self._verifiers.items() if one not in self._in_use]
        while idle and not fits():
            del self._verifiers[idle.pop(0)]
        memory.release_idle(self.where)
        return fits()


def _key(op: Operator, point: Point) -> object:
    problem, scenario = point
    return op.name, scenario, *sorted(problem.items())


@cache
def rig_for(where: str) -> Rig:
    return Rig(where)

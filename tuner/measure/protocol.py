"""What passes between a sweep and its measuring worker. Importing this does not import torch."""

from dataclasses import dataclass

from tuner.measure.race import Samples
from tuner.spec.device import Work
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem

TASKS = "tuner.measure.tasks"
DEFAULT_TIMEOUT_S = 60.0
Point = tuple[Problem, str]
"""A problem and the scenario of its inputs."""


@dataclass(frozen=True)
class Subject:
    """The problem to measure, the device as PyTorch names it, and how long one candidate may take."""

    op: Operator
    problem: Problem
    where: str
    timeout: float = DEFAULT_TIMEOUT_S

    @property
    def timed_points(self) -> list[Point]:
        """The problem in every timed scenario, and then another size of its bucket."""
        bucket, scenarios = self.op.bucket(self.problem), self.op.timed_scenarios
        low = all(2 * self.problem[name] < first + last for name, first, last in bucket.ranges)
        others = [bucket.upper] if low else [bucket.at(0.5), bucket.lower]
        other = [(problem, scenarios[0]) for problem in others if problem != self.problem][:1]
        return [(self.problem, scenario) for scenario in scenarios] + other

    @property
    def checked_points(self) -> list[Point]:
        """The further points that a winner must be right at: both edges, in plain and awkward scenarios."""
        bucket, timed = self.op.bucket(self.problem), self.timed_points
        edges = [bucket.lower] if bucket.lower == bucket.upper else [bucket.lower, bucket.upper]
        scenarios = (self.op.timed_scenarios[0], *self.op.checked_scenarios)
        return [(edge, scenario) for edge in edges for scenario in scenarios if (edge, scenario) not in timed]


@dataclass(frozen=True)
class Timings:
    samples: list[Samples]
    """For each contender, in the order given."""
    work: Work | None
    """Of the first point."""
    winner: int = 0

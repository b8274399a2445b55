"""Verifies and times what dispatch would run, beside the heuristic's choice and stock PyTorch."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

from tuner.measure.compiler import Binary, CompilePool
from tuner.measure.failures import Failure, headline
from tuner.measure.protocol import DEFAULT_TIMEOUT_S, TASKS, Subject
from tuner.runtime.session import Session
from tuner.search.jobs import read_seconds
from tuner.search.machine import Machine
from tuner.search.scheduler import Runner
from tuner.search.workload import Operators, Shape, asked_targets, default_targets, load_operators, timeable
from tuner.spec.config import Config, to_json
from tuner.spec.errors import InputError, TunerError

BASELINE = "torch"
_ROUNDS = 25


@dataclass(frozen=True)
class Row:
    op: str
    gpu: str
    problem: dict[str, Any]
    contender: str
    """The source of dispatch's choice (`tuned` or `nearest`), `heuristic`, or `torch`."""
    config: dict[str, Any] | None
    time_us: float | None = None
    tflop_per_s: float | None = None
    gb_per_s: float | None = None
    floor_us: float | None = None
    error: str | None = None


def bench(
    op: Operators = None,
    shapes: Shape | Iterable[Shape] = (),
    *,
    workload: str | os.PathLike[str] | None = None,
    timeout: float | str = DEFAULT_TIMEOUT_S,
    device: str | None = None,
) -> list[Row]:
    """One row for each contender on each problem. Nothing is stored."""
    operators, seconds = load_operators(op), read_seconds("the timeout", timeout)
    targets = [(one, timeable(one, problem)) for one, problem in asked_targets(operators, shapes, workload)]
    if not (operators or targets):
        raise InputError("nothing is named: give --op or --workload")
    with Machine(device) as machine, CompilePool(2 * seconds) as pool:
        runner, session = machine.runners[0], Session()
        targets = targets or [target for one in operators for target in default_targets(one, runner.device)]
        subjects = [Subject(*target, runner.where, seconds) for target in targets]
        plans = [(subject, _contenders(subject, runner, session)) for subject in subjects]
        binaries = [_request_binaries(subject, configs, runner, pool) for subject, configs in plans]
        # Every compile ends before any timing begins.
        failures = [_compile_failures(of_plan, pool) for of_plan in binaries]
        return [
            row
            for (subject, configs), failed in zip(plans, failures, strict=True)
            for row in _compare(runner, subject, configs, failed)
        ]


def _request_binaries(
    subject: Subject, configs: Mapping[str, Config | None], runner: Runner, pool: CompilePool
) -> dict[str, Binary | None]:
    binaries = {}
    for name, config in configs.items():
        if config is not None:
            binaries[name] = Binary.of(subject.op, config, subject.problem, runner.device)
            pool.request(binaries[name])
    return binaries


def _compile_failures(binaries: Mapping[str, Binary | None], pool: CompilePool) -> dict[str, Failure]:
    return {name: failure for name, binary in binaries.items() if (failure := pool.finish(binary))}


def _contenders(subject: Subject, runner: Runner, session: Session) -> dict[str, Config | None]:
    """Each contender's config, by its name. Stock PyTorch has none."""
    op, bucket = subject.op, subject.op.bucket(subject.problem)
    choice = session.choose(op, bucket, runner.device)
    configs: dict[str, Config | None] = {choice.source: choice.config}
    configs["heuristic"] = op.ranked(bucket, runner.device)[0]
    if runner.worker.call(f"{TASKS}:has_baseline", subject):
        configs[BASELINE] = None
    return configs


def _compare(
    runner: Runner, subject: Subject, configs: Mapping[str, Config | None], failures: dict[str, Failure]
) -> list[Row]:
    """Time the contenders side by side. If one fails, it joins `failures`, and the rest start again."""
    figures: dict[str, dict[str, Any]] = {}
    while not figures and (names := [name for name in configs if name not in failures]):
        answer = runner.worker.call(f"{TASKS}:compare", subject, [configs[name] for name in names], _ROUNDS)
        if isinstance(answer, Failure):
            if not answer.blame:
                raise TunerError(answer.error)
            failures[names[answer.blame.index]] = answer
            continue
        for name, (samples,) in zip(names, answer.samples, strict=True):
            time_us, work = median(samples), answer.work
            figures[name] = {
                "time_us": time_us,
                "tflop_per_s": work and work.flops / time_us / 1e6,
                "gb_per_s": work and work.bytes / time_us / 1e3,
                "floor_us": work and runner.device.floor_us(work),
            }
    for name, failure in failures.items():
        figures[name] = {"error": f"{failure.outcome.value}: {headline(failure.error)}"}
    return [
        Row(
            op=subject.op.name,
            gpu=runner.device.name,
            problem=dict(subject.problem),
            contender=name,
            config=None if config is None else to_json(config),
            **figures[name],
        )
        for name, config in configs.items()
    ]

"""`tuner.sweep`: reads what is asked for, and runs it on this machine or on a cluster."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tuner.measure.protocol import DEFAULT_TIMEOUT_S
from tuner.search import sweep as search
from tuner.search.jobs import Backend, Event, Options, Planner, read_seconds
from tuner.search.machine import device_for_listing, local
from tuner.search.request import Request
from tuner.search.sampler import check_sampler
from tuner.search.sweep import Plan, Report
from tuner.search.workload import Operators, Shape, Target, asked_targets, load_operators
from tuner.spec import registry
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Operator

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler


def sweep(
    op: Operators = None,
    shapes: Shape | Iterable[Shape] = (),
    *,
    workload: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    tp: int | None = None,
    ep: int | None = None,
    ep_implementation: str | None = None,
    train: bool = False,
    max_tokens: int | None = None,
    dequantize: bool = False,
    engine: str | None = None,
    out: str | os.PathLike[str] | None = None,
    misses: bool = False,
    stale: bool = False,
    dry_run: bool = False,
    trials: int | None = None,
    budget: float | str | None = None,
    sampler: str | BaseSampler = "auto",
    timeout: float | str = DEFAULT_TIMEOUT_S,
    seed: int = 0,
    device: str | None = None,
    ray: str | None = None,
    db: str | None = None,
    progress: Callable[[Plan | Event], None] = lambda event: None,
) -> Report:
    """Tune one operator or several and store the winners: what `tuner sweep` does, with the same options.

    A shape is a mapping or text like `rows=4096,k=2048`. `sampler` may also be an Optuna sampler. A bucket
    that ends without a winner raises nothing: its result holds the cause, and the report is not `ok`.
    `engine` is the option `--for`.
    """
    start = time.monotonic()
    options = read_options(sampler, trials, budget, timeout, seed, stale)
    if engine is not None or out is not None:
        from tuner.integrations import engines

        _refuse_beside_engine(
            op=op, shape=shapes, workload=workload, ep_implementation=ep_implementation, train=train,
            misses=misses, stale=stale, ray=ray,
        )  # fmt: skip
        if engine is None or model is None or not (out or dry_run):
            raise InputError("an engine's files take all three of --model, --for and --out: add the rest")
        folder = engines.Folder(engines.named(engine), out or ".", **_given(max_tokens=max_tokens))
        layers = engines.read_layers(folder.engine, model, **_given(tp=tp, ep=ep, dequantize=dequantize))
        return engines.run(folder, layers, options, device, db, progress, start, dry_run)
    operators = load_operators(op)
    asked = asked_targets(operators, shapes, workload)
    of_model = _model_targets(
        operators, model, tp=tp, ep=ep, ep_implementation=ep_implementation, train=train,
        max_tokens=max_tokens, dequantize=dequantize,
    )  # fmt: skip
    if not (operators or asked or model is not None or misses or stale):
        raise InputError(
            f"give --op, --model, --workload, --misses or --stale. Operators: {', '.join(registry.names())}"
        )
    if misses and stale:
        raise InputError("--misses and --stale choose different buckets: run one after the other")
    request = Request(operators, asked, misses, stale, of_model)
    if dry_run:
        return search.dry_run(request, device_for_listing(device), db, start)

    def open_backend(jobs_for: Planner) -> AbstractContextManager[Backend]:
        if ray is None:
            return local(device, options, jobs_for)
        from tuner.integrations.ray import Cluster

        return Cluster(ray, device)

    return search.run(request, options, open_backend, db, progress, start)


def read_options(
    sampler: str | BaseSampler,
    trials: int | None,
    budget: float | str | None,
    timeout: float | str,
    seed: int,
    stale: bool,
) -> Options:
    check_sampler(sampler)
    if trials is not None and not (type(trials) is int and trials > 0):
        raise InputError(f"trials={trials!r:.60} is not allowed: give a whole number above zero")
    if not (type(seed) is int and 0 <= seed < 2**32):
        raise InputError(f"seed={seed!r:.60} is not allowed: give a whole number from 0 to {2**32 - 1}")
    if stale and (trials or sampler != "auto"):
        raise InputError(
            "--stale times only the leading configs: leave it out to search with --trials or --sampler"
        )
    options = Options(
        trials=trials,
        budget=None if budget is None else read_seconds("the budget", budget),
        timeout=read_seconds("the timeout", timeout),
        seed=seed,
        leaders_only=stale,
    )
    if isinstance(sampler, str):
        return replace(options, sampler=sampler)
    from tuner.search.optuna_strategy import GivenSampler

    return replace(options, sampler=GivenSampler(sampler))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _refuse_beside_engine(**options: Any) -> None:
    for name in (name for name, value in options.items() if value):
        flag = name.replace("_", "-")
        raise InputError(f"--for tunes an engine's kernel for --model, on this machine: leave out --{flag}")


def _model_targets(
    ops: list[Operator], model: str | os.PathLike[str] | None, **options: Any
) -> Callable[[Device], list[Target]]:
    """The problems of a model on a device, or those of them that are for `ops`."""
    options = _given(**options)
    if model is None:
        if options:
            raise InputError(f"--{next(iter(options)).replace('_', '-')} describes a model: add --model")
        return lambda device: []
    from tuner.integrations.models import as_loaded, model_problems

    targets = model_problems(model, **options)
    names, only = dict.fromkeys(op.name for op, _ in targets), {op.name for op in ops}
    if unused := only - names.keys():
        raise InputError(f"the model does not run {min(unused)}: leave out --op, or give {', '.join(names)}")
    targets = [target for target in targets if not only or target[0].name in only]
    is_sharded = options.get("tp", 1) > 1 or options.get("ep", 1) > 1
    return lambda device: targets if is_sharded else as_loaded(targets, device)

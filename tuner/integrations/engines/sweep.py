"""A sweep for an engine: tune every token count of a model's layers, and write the engine's files."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tuner.integrations.engines import survey
from tuner.integrations.engines.engine import Engine
from tuner.integrations.engines.folder import Folder, LayerFile
from tuner.integrations.engines.operator import EngineMoe
from tuner.measure.compiler import CompilePool
from tuner.measure.worker import Worker
from tuner.search import sweep
from tuner.search.jobs import Event, Options, Result, Status, Usage
from tuner.search.machine import Local, Machine
from tuner.search.persistence import standing_winners
from tuner.search.request import Request
from tuner.search.sweep import Plan, Report
from tuner.spec.errors import InputError
from tuner.spec.problem import Problem
from tuner.spec.records import Winner

_log = logging.getLogger(__name__)
# This many token counts are tuned at once, which keeps the compile pool busy. The others wait, and can then
# start from the trials of their neighbours.
_OPEN_COUNTS = 5


@dataclass(frozen=True)
class EngineReport(Report):
    """With no `devices`, nothing was measured, and the results are the stored winners."""

    engine: Engine
    folder: Path
    files: Sequence[Path]
    backups: dict[Path, Path]
    """Where the earlier content is of each file that was replaced."""

    def to_json(self) -> dict[str, Any]:
        return {
            **super().to_json(),
            "environment": {self.engine.variable: str(self.folder)},
            "files": list(map(str, self.files)),
            "backups": {str(path): str(backup) for path, backup in self.backups.items()},
        }


def run(
    folder: Folder,
    layers: Sequence[Problem],
    options: Options,
    device: str | None,
    db: str | None,
    progress: Callable[[Plan | Event], None],
    start: float,
    dry_run: bool = False,
) -> Report:
    """Where nothing can run a Triton kernel, the files are written from the stored winners."""
    engine = folder.engine
    with CompilePool(2 * options.timeout) as pool, Machine(device) as machine:
        runner = machine.runners[0]
        can_tune = not runner.device.is_cpu or os.environ.get("TRITON_INTERPRET") == "1"
        if can_tune:
            name = _device_name(engine, machine, layers)
            layers = [{**layer, "device_name": name} for layer in layers]
        elif not dry_run:
            return _write_stored(folder, layers, runner.worker, db, start)
        files = [folder.file(layer) for layer in layers]
        if not dry_run:
            folder.check_writable()
            for file in files:
                _ask_defaults(file, file.counts, runner.worker)
        problems = [(file, problem) for file in files for problem in folder.tuned(file)]
        op = EngineMoe(engine, [(problem, file.defenders(problem["tokens"])) for file, problem in problems])
        request = Request([op], [(op, problem) for _, problem in problems])
        if dry_run:
            return _by_tokens(sweep.dry_run(request, runner.device, db, start))
        backend, options = Local(machine.runners, pool), replace(options, most_open=_OPEN_COUNTS)
        report = sweep.run(request, options, lambda _: nullcontext(backend), db, progress, start)
    own = [one for one in standing_winners(db, op.name) if one.key.gpu == runner.device.name]
    current = [one for one in own if one.provenance.source_hash == op.source_hash()]
    for file in files:
        if winners := _winners_of(file.layer, current):
            folder.write(file, winners)
    return _finished(folder, report)


def _device_name(engine: Engine, machine: Machine, layers: Sequence[Problem]) -> str:
    engine.source(engine.kernel_module)
    if any(one.device != machine.first_gpu for one in machine.runners if not one.device.is_cpu):
        raise InputError(
            f"{engine.title} names its files after the first GPU, and this machine has several models: "
            "choose GPUs of one with CUDA_VISIBLE_DEVICES"
        )
    return survey.device_name(machine.runners[0].worker, engine, layers)


def _ask_defaults(file: LayerFile, counts: Sequence[int], worker: Worker) -> None:
    defaults = survey.defaults(worker, file.engine, list(map(file.at, counts)))
    file.defaults.update(zip(counts, defaults, strict=True))


def _winners_of(layer: Problem, winners: Sequence[Winner]) -> dict[int, Winner]:
    """The layer's winners by token count. Where a count has several, the last one in the list holds."""
    exact = {name: value for name, value in layer.items() if name != "tokens"}
    return {one.key.bucket.upper["tokens"]: one for one in winners if dict(one.key.bucket.exact) == exact}


def _write_stored(
    folder: Folder, layers: Sequence[Problem], worker: Worker, db: str | None, start: float
) -> EngineReport:
    """A file for every device that has winners. Those of the installed kernel go before any others."""
    engine, op = folder.engine, EngineMoe(folder.engine)
    code = op.source_hash() if engine.installed else None
    stored = standing_winners(db, op.name)
    stored.sort(key=lambda one: (one.provenance.source_hash == code, one.revision))
    names = dict.fromkeys(str(one.key.bucket.upper.get("device_name")) for one in stored)
    named = [{**layer, "device_name": name} for name in names for layer in layers]
    found = [(folder.file(layer), winners) for layer in named if (winners := _winners_of(layer, stored))]
    if not found:
        lacking = "no GPU" if engine.installed else f"no GPU, {engine.title} is not installed"
        raise InputError(
            f"this machine has {lacking}, and the database has no {engine.title} winners for this model with "
            f"these --tp and --ep: run this on a GPU, in {engine.title}'s environment, or `tuner import` them"
        )
    for file, winners in found:
        if gaps := [count for count in file.counts if count not in winners and not file.present(count)]:
            if not engine.installed:
                raise InputError(
                    f"there is no winner for {gaps[0]} tokens, and {engine.title} is not installed to give "
                    "its default: install it, or finish the sweep on a GPU"
                )
            _ask_defaults(file, gaps, worker)
    results = []
    for file, winners in found:
        folder.write(file, winners)
        results += [Result(one.key, file.at(at), Status.UNCHANGED, one) for at, one in winners.items()]
    if not engine.installed:
        _log.warning("%s is not installed, so the folder has nothing of its bundled files", engine.title)
    elif any(one.winner and one.winner.provenance.source_hash != code for one in results):
        _log.warning("some winners are of another release of the kernel: tune them again on a GPU")
    seconds = time.monotonic() - start
    return _finished(folder, Report([], results, seconds, seconds, Usage()))


def _finished(folder: Folder, report: Report) -> EngineReport:
    if folder.written and folder.engine.installed:
        folder.restore_hidden_files()
    return EngineReport(
        **vars(_by_tokens(report)),
        engine=folder.engine,
        folder=folder.path,
        files=folder.written,
        backups=folder.backups,
    )


def _by_tokens(report: Report) -> Report:
    results = sorted(report.results, key=lambda one: (one.key.bucket.exact, one.key.bucket.ranges))
    return replace(report, results=results)

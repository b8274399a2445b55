"""How sweeps and benchmarks are shown."""

from __future__ import annotations

import csv
import json
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tuner.cli.output import complain, print_table, printable, say
from tuner.spec.entry import with_launch
from tuner.spec.labels import bucket_label, counted, fields_text, ratio_label, time_label

if TYPE_CHECKING:
    from tuner.search.bench import Row
    from tuner.search.sweep import Report
    from tuner.spec.device import Device


@contextmanager
def sweep_progress() -> Iterator[Callable[[object], None]]:
    """A bar on standard error, which leaves standard output to the report."""
    from rich import progress
    from rich.console import Console

    from tuner.search.jobs import Measured, Result
    from tuner.search.sweep import Plan

    console = Console(stderr=True, markup=False, highlight=False)
    counts = {"trials": 0, "failed": 0}
    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("buckets, {task.fields[trials]} trials, {task.fields[failed]} failed"),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=None, trials=0, failed=0)

    def show(event: object) -> None:
        if isinstance(event, Plan):
            bar.update(task, total=event.buckets)
            if event.buckets:
                console.print(printable(_announcement(event.devices, event.buckets)), soft_wrap=True)
        elif isinstance(event, Measured):
            counts["trials"] += 1
            counts["failed"] += event.trial.time_us is None
            bar.update(task, trials=counts["trials"], failed=counts["failed"])
        elif isinstance(event, Result):
            bar.advance(task)

    try:
        with bar:
            yield show
    except KeyboardInterrupt:
        complain(f"interrupted with {counts['trials']} new trials kept: the same command resumes")
        raise


def _announcement(devices: Sequence[Device], buckets: int) -> str:
    models = ", ".join(f"{devices.count(one)} × {one.name}" for one in dict.fromkeys(devices))
    if devices[0].is_cpu:
        models = (
            f"the CPU ({models}) and no GPU: portable PyTorch configs only, stored under architecture cpu"
        )
    return f"Tuning {counted(buckets, 'bucket')} on {models}."


def print_dry_run(report: Report) -> None:
    rows = [[result.key.op, fields_text(result.problem)] for result in report.results]
    print_table(["operator", "problem"], rows)
    say(f"A sweep would tune {counted(len(rows), 'bucket')} on {report.devices[0].name}.")


def print_sweep(report: Report, against: str = "heuristic") -> None:
    labels = _labels([(f"{r.key.op} on {r.key.gpu}", bucket_label(r.key)) for r in report.results])
    rows = []
    for label, result in zip(labels, report.results, strict=True):
        figures: list[str | None] = [None] * 4
        if won := result.winner:
            ratios = _ratio(won.heuristic_us, won.time_us), _ratio(won.time_us, with_launch(won.floor_us))
            figures = [fields_text(won.config), time_label(won.time_us), *ratios]
        trials = f"{result.trials} ({result.failures} failed)" if result.failures else result.trials
        rows.append([label, *figures, trials, result.status])
    print_table(["bucket", "winner", "time", f"gain over {against}", "over floor", "trials", "status"], rows)
    worst = max(report.results, key=lambda result: result.failures)
    if worst.cause:
        say(f"Failures, in the bucket with the most: {worst.cause}. `tuner show --trials` lists them.")
    usage = report.usage
    parts = {"start-up": report.startup_seconds, **usage.device_seconds}
    spent = ", ".join(f"{name} {seconds:.1f}" for name, seconds in parts.items() if seconds >= 0.05)
    say(f"Took {report.seconds:.1f} s: {spent}.")
    if usage.compiled:
        say(f"Meanwhile {usage.compiled} kernels compiled, in {usage.compile_seconds:.1f} s of CPU time.")


def print_engine_sweep(report: Any) -> None:
    """`report` is that of a sweep with `--for`."""
    engine = report.engine
    print_sweep(report, against=engine.title)
    if not report.devices:
        say("No GPU was used: these are the stored winners.")
    for path, backup in report.backups.items():
        say(f"Kept the earlier {path.name} as {backup}")
    for path in report.files:
        say(f"Wrote {path}")
    if report.files:
        say(f"{engine.title} reads this for its Triton kernel (`{engine.backend_flag}`), once you set:")
        say(f"export {engine.variable}={shlex.quote(str(report.folder))}")


def print_bench(rows: Sequence[Row]) -> None:
    labels = _labels([(f"{row.op} on {row.gpu}", fields_text(row.problem) or "") for row in rows])
    cells = []
    for label, row in zip(labels, rows, strict=True):
        rates = (f"{rate:.1f}" if rate and rate >= 0.05 else None for rate in (row.tflop_per_s, row.gb_per_s))
        figures = time_label(row.time_us), *rates, _ratio(row.time_us, with_launch(row.floor_us))
        cells.append([label, row.contender, *figures, row.error or fields_text(row.config)])
    print_table(["problem", "contender", "time", "TFLOP/s", "GB/s", "over floor", "config"], cells)


def print_bench_csv(rows: Sequence[Row]) -> None:
    def cell(value: object) -> object:
        if isinstance(value, dict):
            return json.dumps(value)
        if isinstance(value, str):  # A spreadsheet would run text that starts like a formula.
            return "'" * value.startswith(tuple("=+-@\t")) + printable(value)
        return value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    fields = list(dict.fromkeys(name for row in rows for name in row.problem))
    figures = [name for name in vars(rows[0]) if name not in ("op", "gpu", "problem")]
    writer.writerow(["op", "gpu", *map(cell, fields), *figures])
    for row in rows:
        values = [row.op, row.gpu, *map(row.problem.get, fields), *(getattr(row, name) for name in figures)]
        writer.writerow(map(cell, values))


def _labels(rows: Sequence[tuple[str, str]]) -> list[str]:
    """Print what all rows share of their subject and their fields, once, and return the rest of each."""
    parts = [[subject, *fields.split()] for subject, fields in rows]
    shared = [part for part in parts[0] if all(part in others for others in parts)]
    if len(shared) == len(parts[0]):
        shared.pop()  # So that a lone row still has a label.
    say(" ".join(shared))
    return [" ".join(part for part in row if part not in shared) for row in parts]


def _ratio(one: float | None, other: float | None) -> str | None:
    return ratio_label(one / other if one and other else None)

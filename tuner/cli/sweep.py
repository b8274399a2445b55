"""The commands that measure: sweep, retry and bench."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.options import Db, Json, OptionalOp, Timeout, Trials, note_local
from tuner.cli.output import print_json, say
from tuner.cli.timings import (
    print_bench,
    print_bench_csv,
    print_dry_run,
    print_engine_sweep,
    print_sweep,
    sweep_progress,
)
from tuner.spec.errors import InputError, TunerError
from tuner.spec.labels import fields_text, time_label

app = typer.Typer()

Ops = Annotated[
    list[str] | None, typer.Option("--op", help="A name, or package.module:object. May be repeated.")
]
Shapes = Annotated[list[str] | None, typer.Option("--shape", help="Like rows=4096,k=2048. May be repeated.")]
Workload = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML, JSON or CSV list of problems.")]
Where = Annotated[str | None, typer.Option("--device", help="cpu or cuda:N. [default: idle GPUs, else cpu]")]


@app.command()
def sweep(
    op: Ops = None,
    shapes: Shapes = None,
    workload: Workload = None,
    model: Annotated[
        str | None, typer.Option(metavar="CONFIG", help="A model's config.json, folder or hub id.")
    ] = None,
    tp: Annotated[int | None, typer.Option(help="Ranks that split the width of the model's experts.")] = None,
    ep: Annotated[int | None, typer.Option(help="Ranks that share out the model's experts.")] = None,
    ep_implementation: Annotated[
        str | None, typer.Option(help="all_to_all or all_reduce. [default: all_to_all with --train]")
    ] = None,
    train: Annotated[bool, typer.Option("--train", help="Tune the model's backward pass too.")] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            help="The most tokens in one pass of the model.", show_default="32768, or 4096 with --for"
        ),
    ] = None,
    dequantize: Annotated[
        bool, typer.Option("--dequantize", help="Tune a quantised model for its weights loaded in 16 bits.")
    ] = False,
    for_engine: Annotated[
        str | None,
        typer.Option("--for", metavar="ENGINE", help="vllm or sglang: tune its kernel for --model."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for the engine's files.")
    ] = None,
    misses: Annotated[
        bool, typer.Option("--misses", help="Tune the shapes that dispatch has noted.")
    ] = False,
    stale: Annotated[bool, typer.Option("--stale", help="Verify and time stale winners again.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the problems, and tune nothing.")] = False,
    trials: Trials = None,
    budget: Annotated[str | None, typer.Option(help="Time for all buckets together, like 60s.")] = None,
    sampler: Annotated[str, typer.Option(help="auto, tpe, random, or grid for every config.")] = "auto",
    timeout: Timeout = "60s",
    seed: Annotated[int, typer.Option(help="Seeds the sampler.")] = 0,
    device: Where = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Search, compile, verify and time configs, and store the winners."""
    if ray is None and not dry_run:
        _start_workers_early(compiling=device != "cpu" and not for_engine)
    from tuner import sweeps

    with redirect_stdout(sys.stderr), sweep_progress() as progress:  # Ray prints its news there.
        report = sweeps.sweep(
            op,
            shapes or (),
            workload=workload,
            model=model,
            tp=tp,
            ep=ep,
            ep_implementation=ep_implementation,
            train=train,
            max_tokens=max_tokens,
            dequantize=dequantize,
            engine=for_engine,
            out=out,
            misses=misses,
            stale=stale,
            dry_run=dry_run,
            trials=trials,
            budget=budget,
            sampler=sampler,
            timeout=timeout,
            seed=seed,
            device=device,
            ray=ray,
            db=db,
            progress=progress,
        )
    if as_json:
        print_json(report.to_json())
    elif not report.results:
        say(f"Nothing to do: there are no {'stale winners' if stale else 'noted misses'} for this device.")
    elif dry_run:
        print_dry_run(report)
    elif for_engine:
        print_engine_sweep(report)
    else:
        print_sweep(report)
    if not report.ok:
        causes = [
            result.error or "the budget ran out first" for result in report.results if not result.winner
        ]
        raise TunerError(
            f"no winner for {len(causes)} of {len(report.results)} buckets: {max(causes, key=causes.count)}"
        )


@app.command()
def retry(
    trial: Annotated[int, typer.Argument(help="The trial's id, as `tuner show --trials` prints it.")],
    op: OptionalOp = None,
    timeout: Timeout = "60s",
    device: Where = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Run one stored trial again by itself, and print its time or its whole error."""
    from tuner.search.retry import retry as run_again

    note_local(db, "`tuner pull` brings a service's trials into it, under ids of their own.")
    new = run_again(trial, op, timeout=timeout, device=device, db=db)
    if as_json:
        print_json(asdict(new))
    elif new.error is None:
        say(f"Trial {new.id} passed in {time_label(new.time_us)}: {fields_text(new.config)}")
    if new.error is not None:
        raise TunerError(f"trial {new.id} ended in {new.outcome.value}: {new.error}")


@app.command()
def bench(
    op: Ops = None,
    shapes: Shapes = None,
    workload: Workload = None,
    timeout: Timeout = "60s",
    device: Where = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Verify and time the tuned choice, the heuristic and stock PyTorch. Nothing is stored."""
    if as_csv and as_json:
        raise InputError("--csv and --json are two forms of one report: choose one")
    _start_workers_early()
    from tuner.search.bench import BASELINE
    from tuner.search.bench import bench as time_contenders

    rows = time_contenders(op, shapes or (), workload=workload, timeout=timeout, device=device)
    if as_json:
        print_json([asdict(row) for row in rows])
    elif as_csv:
        print_bench_csv(rows)
    else:
        print_bench(rows)
    if failed := [row for row in rows if row.error and row.contender != BASELINE]:
        raise TunerError(f"the {failed[0].contender} config of {failed[0].op} failed: {failed[0].error}")


def _start_workers_early(compiling: bool = False) -> None:
    """The workers' slow imports then overlap those of this process."""
    from tuner.measure import forkserver

    forkserver.server()
    forkserver.server(compiling=compiling)

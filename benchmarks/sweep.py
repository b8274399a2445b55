"""Measures how quick and how trustworthy a sweep of the twenty GLU shapes is.

    python -m benchmarks.sweep FOLDER [PHASE...] [--shapes 0,7,19]

first       a sweep from an empty database and cache
second      an independent sweep: another seed and database
stale       `sweep --stale` on a copy of the first database, after an edit to a copy of the kernel
exhaustive  `sweep --sampler grid`
compare     the first sweep's winners, timed side by side with those of `second` and `exhaustive`

Each phase leaves its database in FOLDER, so phases may run at different times.
"""

import argparse
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from operator import truediv
from pathlib import Path
from statistics import geometric_mean, median

import tuner
from benchmarks.shapes import TWENTY
from tuner.db.store import Store
from tuner.kernels.grouped.operators import GROUPED_GEMM_GLU as OP
from tuner.measure.failures import Failure
from tuner.measure.protocol import TASKS, Subject
from tuner.search.jobs import key_for
from tuner.search.machine import Machine

PHASES = ("first", "second", "stale", "exhaustive", "compare")
TARGETS = {"second": "within 1.02 either way", "exhaustive": "at most 1.02, and 1.05 on the worst shape"}


def sweep(folder, phase, problems, *options, cwd=None):
    """Run the command as a user would, so that start-up and exit are timed too."""
    workload = folder / "workload.json"
    workload.write_text(json.dumps(problems))
    command = ["sweep", "--op", OP.name, "--workload", workload, "--db", folder / f"{phase}.db", "--json"]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "tuner", *command, *options], stdout=subprocess.PIPE, cwd=cwd
    )
    report = json.loads(done.stdout) | {"wall_seconds": time.perf_counter() - start}
    (folder / f"{phase}.json").write_text(json.dumps(report))
    trials, failures = (sum(result[name] for result in report["results"]) for name in ("trials", "failures"))
    spent = {"start-up": report["startup_seconds"], **report["device_seconds"]}
    print(
        f"{phase}: {report['wall_seconds']:.1f} s, {trials} trials ({failures} failed), {report['compiled']} "
        f"compiles in {report['compile_seconds']:.0f} s of CPU time\n  "
        + ", ".join(f"{name} {seconds:.1f}" for name, seconds in spent.items())
    )
    return report["wall_seconds"]


def stale(folder, problems):
    edited = folder / "edited"
    shutil.rmtree(edited, ignore_errors=True)
    shutil.copytree(tuner.__path__[0], edited / "tuner")
    with (edited / "tuner/kernels/grouped/hopper/kernel.py").open("a") as source:
        source.write(f"EDITED_AT = {time.time()}\n")  # A comment would leave the kernel's hash as it is.
    with (
        closing(sqlite3.connect(folder / "first.db")) as first,
        closing(sqlite3.connect(folder / "stale.db")) as copy,
    ):
        first.backup(copy)
    seconds = sweep(folder, "stale", problems, "--stale", cwd=edited)
    share = seconds / json.loads((folder / "first.json").read_text())["wall_seconds"]
    print(f"  {share:.2f} of the first sweep's time (target: a third)")


def compare(folder, problems):
    ratios = {phase: [] for phase in TARGETS}
    print("experts      k      n    rows   first, us  over second  over exhaustive")
    with Machine() as machine:
        runner = machine.runners[0]
        for problem in map(OP.problem, problems):
            key, configs = key_for(OP, problem, runner.device), {}
            for phase in ("first", *TARGETS):
                with Store(str(folder / f"{phase}.db"), "read") as store:
                    winner = store.winner(key)
                if winner and (config := OP.restore(winner.config, key.bucket, runner.device)):
                    configs[phase] = config
            subject = Subject(OP, problem, runner.where)
            timings = runner.worker.call(f"{TASKS}:compare", subject, list(configs.values()), 60)
            if isinstance(timings, Failure):
                sys.exit(timings.error)
            times = {phase: samples[0] for phase, samples in zip(configs, timings.samples, strict=True)}
            line = "{experts:7}{k:7}{n:7}{rows:8}".format(**problem) + f"{median(times['first']):12.1f}"
            for phase in TARGETS:
                if phase in times:
                    # Round for round, as the clock drifts by more than the winners differ.
                    ratios[phase].append(median(map(truediv, times["first"], times[phase])))
                line += f"{ratios[phase][-1]:13.3f}" if phase in times else " " * 13
            print(line)
    for phase, values in ratios.items():
        if values:
            spread = f"{geometric_mean(values):.3f} (from {min(values):.3f} to {max(values):.3f})"
            print(f"first over {phase}, on {len(values)} shapes: {spread}; target: {TARGETS[phase]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("phases", nargs="*", metavar="PHASE", help="by default, all")
    parser.add_argument("--shapes", help="positions among the twenty; by default, all")
    parser.add_argument("--small", action="store_true", help="shrink the shapes, to try this out on a CPU")
    args = parser.parse_args()
    if unknown := set(args.phases) - set(PHASES):
        parser.error(f"unknown phase {unknown.pop()}: choose from {', '.join(PHASES)}")
    folder, phases = args.folder.absolute(), args.phases or PHASES
    problems = [TWENTY[int(i)].fields for i in (args.shapes.split(",") if args.shapes else range(20))]
    if args.small:
        problems = [{**problem, "experts": 4, "k": 64, "n": 32} for problem in problems]
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(TUNER_CACHE_DIR=str(folder / "cache"), TUNER_SHIPPED="0")
    if "first" in phases:
        if (folder / "first.db").exists() or (folder / "cache").exists():
            parser.error(f"the first sweep must start empty, but {folder} has been used: name another folder")
        sweep(folder, "first", problems)
    if "stale" in phases:
        stale(folder, problems)
    if "second" in phases:
        sweep(folder, "second", problems, "--seed", "1")
    if "exhaustive" in phases:
        sweep(folder, "exhaustive", problems, "--sampler", "grid")
    if "compare" in phases:
        compare(folder, problems)


if __name__ == "__main__":
    main()

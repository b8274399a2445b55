"""Gets a benchmark's problems ready to be called."""

import argparse
import json
import tempfile
from pathlib import Path

import tuner
from benchmarks.compiling import compile_all
from tuner.runtime.devices import describe
from tuner.spec import registry


def parser_for(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--held-out", action="store_true", help="two other models")
    parser.add_argument("--no-sweep", action="store_true", help="use the winners that there are")
    return parser


def tune(calls, **options):
    """Sweep each (operator, shape) that the database lacks."""
    with tempfile.TemporaryDirectory() as folder:
        workload = Path(folder, "workload.json")
        workload.write_text(json.dumps([{"op": name, **fields} for name, fields in calls]))
        if not tuner.sweep(workload=workload, **options).ok:
            print("some buckets have no winner, and run their heuristic")


def prepare(calls, where, sweep=True):
    """Tune the calls, and compile their choices on all cores."""
    if sweep:
        tune(calls, device=str(where))
        tuner.refresh()
    targets = [(op, op.problem(fields)) for name, fields in calls for op in [registry.get(name)]]
    compile_all(((op, tuner.lookup(op, **one).config, one) for op, one in targets), describe(where))

"""Gets a benchmark's problems ready to be called."""

import json
import tempfile
from pathlib import Path

import tuner
from tuner.measure.compiler import Binary, CompilePool
from tuner.runtime.devices import describe
from tuner.spec import registry


def prepare(calls, where, sweep=True):
    """Tune each (operator, shape) that the database lacks, and compile the choices on all cores."""
    if sweep:
        with tempfile.TemporaryDirectory() as folder:
            workload = Path(folder, "workload.json")
            workload.write_text(json.dumps([{"op": name, **fields} for name, fields in calls]))
            tuner.sweep(workload=workload, device=str(where))
        tuner.refresh()
    with CompilePool(timeout=600) as pool:
        binaries = []
        for name, fields in calls:
            op, config = registry.get(name), tuner.lookup(name, **fields).config
            binaries.append(Binary.of(op, config, op.problem(fields), describe(where)))
            pool.request(binaries[-1])
        for binary in binaries:
            pool.finish(binary)

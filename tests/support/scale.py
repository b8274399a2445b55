"""A small operator with every kind of knob value, and results for it that were never timed."""

from dataclasses import replace
from enum import Enum

from tuner import Case, CuteKernel, Dispatcher, Field, Operator
from tuner.runtime.devices import find_device
from tuner.spec.config import to_json
from tuner.spec.provenance import provenance
from tuner.spec.records import Final, Finalist, Key, Outcome, Provenance, Trial, Winner

OLD = Provenance("0123456789abcdef", "torch 2.0, cutlass-dsl 4.0")


class Order(Enum):
    ROWS = 0
    COLUMNS = 1


def config(block):
    return {"block": block, "tile": (block, (1, 2)), "order": Order(block // 2 % 2), "fused": block > 2}


class Scale(Operator):
    """Its launch returns the result and the config that ran. The heuristic's block is 1; 64 needs 64 rows."""

    name = "scale"
    fields = (
        Field("rows", minimum=0, bucketed=True),
        Field("cols", default=8),
        Field("dtype", str, "float32"),
        Field("dense", bool, True),
    )

    def configs(self, bucket, device):
        return [config(block) for block in (1, 2, 4, 8, 13, 64) if block < 64 or bucket.lower["rows"] >= 64]

    def cost(self, config, problem, device):
        return config["block"] * max(problem["rows"], 1)

    def case(self, problem, scenario, tensors):
        import torch

        return Case({"x": tensors.normal("x", (problem["rows"], problem["cols"]), torch.float32)})

    def reference(self, problem, args):
        return {"out": 2 * args["x"]}

    def bind(self, config, problem, device, compiled):
        if config["block"] == 13:
            raise RuntimeError("unlucky")
        return lambda x: (2 * x, config)


class Compiled(Scale):
    """Each block is a real kernel, which fills one element with the block's number."""

    name = "compiled"

    def kernel(self, config, problem, device):
        return CuteKernel.of("tests.support.fill_kernel:build", value=config["block"])

    def bind(self, config, problem, device, compiled):
        return compiled


SCALE, COMPILED = Scale(), Compiled()
DISPATCHER = Dispatcher(SCALE)


def block_run(x):
    """Call the operator as its public function would, and say which block ran."""
    signature = (x.shape, x.dtype, x.device, x.is_contiguous())
    launch = DISPATCHER.launches.get(signature)
    if launch is None:
        dtype = str(x.dtype).removeprefix("torch.")
        shape = {"rows": len(x), "cols": x.shape[1], "dtype": dtype, "dense": x.is_contiguous()}
        launch = DISPATCHER.plan(signature, shape, x.device)
    return launch(x)[1]["block"]


def key(rows=8, gpu=None, arch=None, op=SCALE, **shape):
    device = find_device(arch or (None if gpu else "cpu"), gpu)
    return Key(op.name, op.version, device.arch, device.name, op.bucket(op.problem({"rows": rows, **shape})))


def winner(block=4, rows=8, beat=(1,), code=None, name=None, op=SCALE, **where):
    """A winner whose final it won against the blocks in `beat`. `name` stores it as another operator's."""
    finalists = [
        Finalist(to_json(config(one)), time, time, [[time, time + 0.5]])
        for one, time in [(block, 10.0), *((one, 25.0) for one in beat)]
    ]
    its_key = key(rows, op=op, **where)
    final = Final([{"problem": dict(its_key.bucket.upper), "scenario": "default"}], finalists)
    its_key = replace(its_key, op=name or op.name)
    return Winner(its_key, to_json(config(block)), code or provenance(op), 10.0, 25.0, 8.0, final)


def trial(block=4, time_us=10.0, error=None):
    outcome = Outcome.CRASH if error else Outcome.OK
    return Trial(to_json(config(block)), {"rows": 8}, outcome, OLD, None if error else time_us, error)


def promote(store, *winners):
    for one in winners:
        assert store.promote(one, store.winner(one.key))

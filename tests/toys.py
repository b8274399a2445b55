"""Small operators that misbehave on purpose. Each doubles a matrix, and a config says how and how slowly."""

import ctypes
import errno
import os
import subprocess
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tuner import Case, CuteKernel, Field, Operator, Work

_calls = count()
_hoard = []


def right(x, out, scenario):
    out.copy_(2 * x)


def segfault(x, out, scenario):
    ctypes.string_at(0)


def abort(x, out, scenario):
    os.write(2, b"last words\n")
    os.abort()


def raises(x, out, scenario):
    raise RuntimeError("too many resources requested")


def hang(x, out, scenario):
    helper = subprocess.Popen(["sleep", "600"])
    if note := os.environ.get("TOY_PIDS"):
        Path(f"{note}.part").write_text(f"{os.getpid()} {os.getppid()} {helper.pid}")
        os.rename(f"{note}.part", note)
    time.sleep(600)


def hang_once(x, out, scenario):
    (right if Path(os.environ["TOY_PIDS"]).exists() else hang)(x, out, scenario)


def greedy(x, out, scenario):
    x.new_empty(2**50)


def skips_a_row(x, out, scenario):
    right(x[:-1], out[:-1], scenario)


def slightly_off(x, out, scenario):
    out.copy_(2 * x + 1e-6)


def needs_even_rows(x, out, scenario):
    right(x[: len(x) // 2 * 2], out[: len(x) // 2 * 2], scenario)


def fails_when_empty(x, out, scenario):
    out.copy_((3 if scenario == "empty" else 2) * x)


def overruns(x, out, scenario):
    right(x, out, scenario)
    out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()


def changes_its_input(x, out, scenario):
    out.copy_(x.mul_(2))


def flaky(x, out, scenario):
    out.copy_((3 if next(_calls) % 10 == 9 else 2) * x)


def crashes_in_the_final(x, out, scenario):
    if scenario == "even" and next(_calls) % 3 == 2:
        os.abort()
    right(x, out, scenario)


def slow_when_even(x, out, scenario):
    time.sleep(0.08 * (scenario == "even"))
    right(x, out, scenario)


def needs_a_fix(x, out, scenario):
    (right if os.environ.get("TOY_FIXED") else raises)(x, out, scenario)


def full_disk(x, out, scenario):
    if not os.environ.get("TOY_FIXED"):
        raise OSError(errno.ENOSPC, "No space left on device")
    right(x, out, scenario)


def loads_the_device(x, out, scenario):
    """Stands in for another process, on a device where none can be noticed."""
    from tuner.measure.clock import Clock

    Clock.contended = lambda self: not os.environ.get("TOY_FIXED")
    right(x, out, scenario)


def other_stream(x, out, scenario):
    import torch

    with torch.cuda.stream(torch.cuda.default_stream()):
        torch.mul(x, 2, out=out)


def illegal_access(x, out, scenario):
    import torch

    out.copy_(x[torch.full((len(x),), 2**40, device=x.device)])


def spins(x, out, scenario):
    import torch

    torch.cuda._sleep(2**35)


def synchronises(x, out, scenario):
    out.copy_(2 * x + 0 * x.sum().item())


def pause(x, ms):
    import torch

    if ms:
        torch.cuda._sleep(int(ms * 1e5)) if x.is_cuda else time.sleep(ms / 1000)


@dataclass(frozen=True)
class Toy(Operator):
    """`space` lists (behaviour, delay) in the order of the cost model. A delay is milliseconds on a CPU."""

    space: tuple = (("right", 6), ("right", 1), ("right", 12))
    name = "toy"
    fields = (Field("rows", minimum=0, bucketed=True), Field("cols", default=32))
    timed_scenarios = ("skewed", "even")
    checked_scenarios = ("empty",)

    def configs(self, bucket, device):
        return [{"how": how, "delay": delay} for how, delay in self.space]

    def workload(self, device):
        return [{"rows": 8}]

    def case(self, problem, scenario, tensors):
        import torch

        shape = (problem["rows"], problem["cols"])
        x = tensors.normal("x", shape, torch.float32, std=1e-5)
        args = {"x": x, "out": tensors.output(shape, torch.float32), "scenario": scenario}
        return Case(args, ("out",), work=Work(2 * x.nbytes, x.numel()))

    def reference(self, problem, args):
        return {"out": 2 * args["x"]}

    def bind(self, config, problem, device, compiled):
        def launch(x, out, scenario):
            pause(x, config["delay"])
            globals()[config["how"]](x, out, scenario)

        return launch

    def baseline(self, problem, device):
        return lambda x, out, scenario: (pause(x, 3), 2 * x)[1]


class InPlace(Toy):
    def case(self, problem, scenario, tensors):
        case = super().case(problem, scenario, tensors)
        return Case({"x": case.args["out"].copy_(case.args["x"])}, ("x",), in_place=("x",))

    def reference(self, problem, args):
        return {"x": 2 * args["x"]}

    def bind(self, config, problem, device, compiled):
        def launch(x):
            assert x.is_cuda or x.abs().max() < 6e-5, "the input has been doubled before"
            pause(x, config["delay"])
            x.mul_(2)

        return launch


class Remembering(Toy):
    """Multiplies by `w` and picks rows by `order`. A behaviour keeps one input until the shape changes."""

    def case(self, problem, scenario, tensors):
        import torch

        case = super().case(problem, scenario, tensors)
        w = tensors.normal("w", (problem["cols"],), torch.float32)
        order = torch.randperm(problem["rows"], generator=tensors.generator("order")).to(tensors.device)
        return Case({"x": case.args["x"], "w": w, "order": order, "out": case.args["out"]}, ("out",))

    def reference(self, problem, args):
        return {"out": args["x"][args["order"]] * args["w"]}

    def bind(self, config, problem, device, compiled):
        kept = {}

        def launch(x, w, order, out):
            pause(x, config["delay"])
            inputs = {"x": x, "w": w, "order": order}
            if (name := config["how"].removeprefix("keeps_")) in inputs:
                if kept.get("shape") != x.shape:
                    kept.update(shape=x.shape, value=inputs[name].clone())
                inputs[name] = kept["value"]
            out.copy_(inputs["x"][inputs["order"]] * inputs["w"])

        return launch


class Compiled(Toy):
    """Its behaviours other than `right` strike in the compiler. Given no binary, it falls back."""

    def kernel(self, config, problem, device):
        return None if config["how"] == "right" else CuteKernel.of("tests.toys:build", how=config["how"])

    def bind(self, config, problem, device, compiled):
        return super().bind({**config, "how": "right"}, problem, device, compiled)


def build(how):
    globals()[how](None, None, None)


class CompiledForGpus(Toy):
    """Asks for a real binary where a GPU is named, so that a scheduler can be tested around a CPU worker."""

    def kernel(self, config, problem, device):
        return None if device.is_cpu else CuteKernel.of("tests.toy_kernel:build", value=config["delay"] % 3)


class Leaky(Toy):
    """Each config keeps some memory for ever, as loaded code does, and notes its worker's resident size."""

    def bind(self, config, problem, device, compiled):
        _hoard.append(b"x" * (1 << 20))
        with open(os.environ["TOY_SIZES"], "a") as sizes:
            print(Path("/proc/self/statm").read_text().split()[1], file=sizes)
        return right


class Knobbed(Toy):
    """Its one config has all of `space` as the value of a knob."""

    def configs(self, bucket, device):
        return [{"how": "right", "delay": 0, "knob": self.space}]


class BrokenReference(Toy):
    def reference(self, problem, args):
        raise KeyError("bias")


TOY = Toy()
HOPELESS = Toy((("raises", 0), ("raises", 1), ("skips_a_row", 0)))
HANGS_ONCE = Toy((("right", 6), ("right", 1), ("hang_once", 12)))
FIXABLE = Toy((("right", 6), ("needs_a_fix", 1)))

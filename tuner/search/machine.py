"""The devices of this machine that a sweep or a benchmark runs on."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from tuner.measure import forkserver
from tuner.measure.compiler import CompilePool
from tuner.measure.failures import Failure
from tuner.measure.protocol import TASKS
from tuner.measure.worker import Worker
from tuner.runtime.devices import find_device
from tuner.search.jobs import Backend, Event, Job, Options, Planner
from tuner.search.scheduler import Runner, compile_ahead, tune
from tuner.spec.device import Device
from tuner.spec.errors import InputError, TunerError


class Machine:
    """The device named, or else every idle visible GPU, or else the CPU. Only workers ever touch them."""

    def __init__(self, device: str | None = None) -> None:
        _check_name(device)
        first = Worker()
        try:
            found = first.call(f"{TASKS}:devices")
            if isinstance(found, Failure):
                raise TunerError(f"cannot list this machine's devices: {found.error}")
            names = _choose({name: is_idle for name, (_, is_idle) in found.items()}, device)
        except BaseException:
            first.close()
            raise
        models: dict[str, Device] = {name: model for name, (model, _) in found.items()}
        self.first_gpu = models.get("cuda:0")
        self.runners = [Runner(name, models[name], Worker() if i else first) for i, name in enumerate(names)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for runner in self.runners:
            runner.worker.close()


class Local:
    """The backend that runs jobs on this machine."""

    def __init__(self, runners: list[Runner], pool: CompilePool) -> None:
        self.devices, self._runners, self._pool = [runner.device for runner in runners], runners, pool

    def tune(self, jobs: Sequence[Job], options: Options) -> Iterator[Event]:
        return tune(jobs, self._runners, options, self._pool)


@contextmanager
def local(device: str | None, options: Options, jobs_for: Planner) -> Iterator[Backend]:
    """Only torch can say what the devices are. While it loads, plan and compile for the GPU NVML sees."""
    with CompilePool(2 * options.timeout) as pool:
        if not forkserver.server().ready and device != "cpu":
            with suppress(InputError):
                if not (likely := find_device(may_load_torch=False)).is_cpu:
                    compile_ahead(jobs_for(likely), options, pool)
        with Machine(device) as machine:
            yield Local(machine.runners, pool)


def device_for_listing(device: str | None) -> Device:
    """The device that a sweep would start on. Only a named GPU takes a worker to find."""
    _check_name(device)
    if device in (None, "cpu"):
        return find_device(device)
    with Machine(device) as machine:
        return machine.runners[0].device


def _check_name(device: str | None) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InputError(f"the device {device!r:.60} is not allowed: give cpu, cuda or cuda:N")


def _choose(is_idle: dict[str, bool], wanted: str | None) -> list[str]:
    """The devices to use. `is_idle` has every device of this machine, by its name in PyTorch."""
    gpus = [name for name in is_idle if name != "cpu"]
    if wanted in is_idle:
        return [wanted]
    if wanted is None or (wanted == "cuda" and gpus):
        return [name for name in gpus if is_idle[name]] or gpus or ["cpu"]
    raise InputError(f"there is no device {wanted}: this machine has {', '.join(is_idle)}")

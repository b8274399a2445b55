"""The questions that a worker puts to the installed engine before a sweep. They also check its interface."""

import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from tuner.integrations.engines import space
from tuner.integrations.engines.engine import Engine, EngineError
from tuner.measure import child
from tuner.measure.failures import Failure, headline
from tuner.measure.worker import SETUP_S, Worker
from tuner.spec.config import Config
from tuner.spec.problem import Problem


def device_name(worker: Worker, engine: Engine, layers: Sequence[Problem]) -> str:
    """The first GPU as the engine names it, once it is certain that the engine can run these layers."""
    return str(_ask(worker, "_device_name", engine, layers))


def defaults(worker: Worker, engine: Engine, problems: Sequence[Problem]) -> list[Config]:
    return list(_ask(worker, "_defaults", engine, problems))


def _ask(worker: Worker, question: str, engine: Engine, problems: Sequence[Problem]) -> Any:
    if isinstance(failure := worker.call(f"{__name__}:_load", engine), Failure):
        raise EngineError(
            f"{engine.title} is installed, but `import {engine.kernel_module}` fails: mend that first. "
            f"{headline(failure.error)}"
        )
    if isinstance(answer := worker.call(f"{__name__}:{question}", engine, problems), Failure):
        raise engine.changed(headline(answer.error))
    return answer


def _load(engine: Engine) -> None:
    child.enter("starting", SETUP_S)
    import_module(engine.kernel_module)


def _device_name(engine: Engine, layers: Sequence[Problem]) -> str:
    from tuner.integrations.engines.launches import check

    smallest = {knob: values[0] for knob, values in space.KNOBS.items()}
    for layer in layers:
        theirs = engine.ask_file_name(layer)
        found = re.search(r"device_name=([^,]*)(,|\.json$)", theirs)
        name = found[1] if found else "GPU"
        if theirs != (ours := engine.file_name({**layer, "device_name": name})):
            raise ValueError(f"it reads {theirs}, and not {ours}")
        check(engine, engine.completed(smallest, layer), layer)
    return name


def _defaults(engine: Engine, problems: Sequence[Problem]) -> list[Config]:
    configs = [dict(engine.ask_default(problem)) for problem in problems]
    if not all("BLOCK_SIZE_M" in config for config in configs):
        raise ValueError("its default config has no BLOCK_SIZE_M")
    return list(configs)

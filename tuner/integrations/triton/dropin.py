"""Takes over Triton's autotuners. The tuner itself is loaded only at the first launch of one."""

import gc
import inspect
import sys
from contextlib import suppress
from types import FunctionType
from typing import Any

from triton.runtime import Autotuner, Heuristics, autotuner

from tuner.integrations.triton import compiling

_STATE = "_tuner_takeover"


def take_over(imported_earlier: bool) -> None:
    """`imported_earlier` says that kernels may exist already, and that libraries may have wrapped `run`."""
    if hasattr(Autotuner, "_run_with_tuner"):
        return
    existing = gc.get_objects() if imported_earlier else []
    candidates = (inspect.unwrap(Autotuner.run), *existing)
    run = next(one for one in candidates if _is_tritons(one, "Autotuner.run"))
    stock_run, stock_bench = FunctionType(run.__code__, run.__globals__), Autotuner._bench

    def run_with_tuner(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = self.__dict__.get(_STATE)
        if state is None or state.autotuner is not self:  # A copy of an autotuner has its original's.
            state = _takeover_of(self, stock_run)
        return state.run(args, kwargs)

    def bench(self: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        """Only a subclass with a `run` of its own gets here. It is told that the winner is the fastest."""
        from tuner.live.choice import outside_dynamo

        verdict = outside_dynamo(_takeover_of(self, stock_run).is_winner)(config, args, kwargs)
        if verdict is None:
            return stock_bench(self, *args, config=config, **kwargs)
        return [0.0 if verdict else float("inf")] * 3

    Autotuner._run_with_tuner, Autotuner._bench = run_with_tuner, bench
    # Changing the function, and not the attribute, keeps whatever libraries have wrapped around it.
    run.__code__ = _run.__code__
    if _is_tritons(Heuristics.run, "Heuristics.run"):
        Heuristics.run = _run_heuristics
    compiling.install(existing)
    _hide_from_dynamo()


def _takeover_of(self: Any, stock_run: Any) -> Any:
    """The autotuner's own `Takeover`, which is made at the first call."""
    from tuner.integrations.triton.autotuner import Takeover

    _hide_from_dynamo()  # PyTorch may have been imported after Triton.
    if _STATE in self.__dict__ and self.__dict__[_STATE].autotuner is not self:
        del self.__dict__[_STATE]
    return self.__dict__.get(_STATE) or self.__dict__.setdefault(_STATE, Takeover(self, stock_run))


def _hide_from_dynamo() -> None:
    """After a graph break, `torch.compile` would trace a launch. Unlike `disable`, this costs no time."""
    with suppress(KeyError, AttributeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(_run.__code__, frames._FrameExecStrategy(skip, skip))


def _is_tritons(function: Any, name: str) -> bool:
    return (
        type(function) is FunctionType
        and function.__globals__ is vars(autotuner)
        and function.__qualname__ == name
    )


def _run(self: Any, *args: Any, **kwargs: Any) -> Any:
    # This becomes the code of `Autotuner.run`, which keeps Triton's globals, so it can use none of ours.
    return self._run_with_tuner(args, kwargs)


def _run_heuristics(self: Any, *args: Any, **kwargs: Any) -> Any:
    """As Triton's, which names all of the arguments anew for each heuristic."""
    arguments = dict(zip(self.arg_names, args), **kwargs)  # noqa: B905
    for name, heuristic in self.values.items():
        arguments[name] = kwargs[name] = heuristic(arguments.copy())
    return self.fn.run(*args, **kwargs)

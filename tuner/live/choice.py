"""Chooses a call's config: a stored winner, or else the winner of a tuning on the spot."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from tuner.live import gpu, known, report, warm_up
from tuner.live.call import Call, LiveChoice
from tuner.live.evidence import covers
from tuner.spec.evidence import Evidence
from tuner.spec.provenance import provenance

T = TypeVar("T")


def choose(call: Call, may_run: bool = True) -> LiveChoice:
    """`may_run` is false for a call that only compiles or traces."""
    start, summary = time.monotonic(), report.current()
    capturing, likeliest = gpu.is_capturing(call.where), None
    for snapshot, entry, key in known.winners(call):
        likeliest = likeliest or key
        if entry.key != call.key or entry.provenance != provenance(call.op):
            continue
        evidence = Evidence.read(entry.live)
        if capturing or not may_run or covers(evidence, call):
            call.served(entry, snapshot)
            summary.count("served", time.monotonic() - start)
            return LiveChoice([key], entry.time_us, stored=True, blanks=evidence.blanks)
    if capturing:
        summary.remark(
            "untuned", call.key, "its first call came during graph capture, so call it once before"
        )
    elif may_run and (choice := _tune(call, likeliest, start)):
        return choice
    keys = sorted(known.usable(call), key=lambda key: key != likeliest)
    return LiveChoice(keys, lasting=may_run and not capturing)


def choose_again(call: Call, watch: warm_up.Watch) -> str | None:
    """The winner's key for a call in which `watch` has seen values. None if the warm-up's must stay."""
    call.restores_itself = False  # The program expects no more trials, so each write must be undone.
    choice = _tune(call, None, time.monotonic())
    watch.keep_only(choice.blanks if choice else ())
    return choice.keys[0] if choice else None


def _tune(call: Call, likeliest: str | None, start: float) -> LiveChoice | None:
    from tuner.live import miss  # It loads the database and the sampler, which a hit needs neither of.

    if choice := miss.tune(call, likeliest):
        report.current().count("served" if choice.stored else "tuned", time.monotonic() - start)
    return choice


def outside_dynamo(function: Callable[..., T]) -> Callable[..., T]:
    """Left alone, `torch.compile` would trace its way into the tuner after a graph break."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function

"""From a call to its launch, in one dictionary lookup."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

from tuner.runtime.devices import describe
from tuner.runtime.kernel_cache import build
from tuner.spec.config import Config
from tuner.spec.errors import InputError
from tuner.spec.operator import Launch, Operator

if TYPE_CHECKING:
    import torch


class Dispatcher:
    """An operator's launches, by call signature.

    The operator's function makes a cheap signature of its arguments: calls with equal signatures must be
    equally valid, on one device and in one bucket. It looks that up in `launches`, and only on a miss
    checks the arguments and calls `plan`.
    """

    def __init__(self, op: Operator) -> None:
        self.op = op
        self.launches: dict[Hashable, Launch] = {}

    def plan(
        self,
        signature: Hashable,
        shape: Mapping[str, object],
        where: torch.device,
        forced: Config | None = None,
    ) -> Launch:
        problem, device = self.op.problem(shape), describe(where)
        bucket = self.op.bucket(problem)
        config = (
            self.op.ranked(bucket, device)[0] if forced is None else self.op.restore(forced, bucket, device)
        )
        if config is None:
            raise InputError(f"{dict(forced or {})} is not a legal config of {self.op.name} for {bucket.key}")
        launch = self.launches[signature] = build(self.op, config, problem, device)
        return launch

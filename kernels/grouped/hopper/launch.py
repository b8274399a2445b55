"""The host side: from an operator's arguments to a call of the compiled kernel."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped import kinds, signature, strides
from tuner.kernels.grouped.hopper.padding import through_copies
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.traits import Traits
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.operator import Launch
from tuner.spec.problem import Problem

_NO_ROUTING = (0, 0, 0, 0)
"""The fields of an `arguments.Routing`."""


def _small(tensor: Tensor) -> tuple[int, int, int, int]:
    """The fields of an `arguments.SmallInput`."""
    width, steps = tensor.element_size(), tensor.stride()
    return tensor.data_ptr(), steps[0] * width, steps[-1] * width, width


def _box_rows(t: Traits, problem: Problem) -> int:
    """About a group's rows: whatever a box holds beyond them is loaded for nothing, or slowly zero-filled."""
    if t.kind == "wgrad":
        return BOX
    typical = (2 << (kinds.live_rows(problem) - 1).bit_length()) // problem.get("experts", 2)
    return min(32, t.tile.m, 1 << max(typical, t.tile.m // 8).bit_length() - 1)


def bind(t: Traits, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
    blocks = device.sm_count - device.sm_count % t.tile.cluster_size
    schedule = (config["band"], _box_rows(t, problem), blocks)
    dynamic, epilogue, scaled = config.get("dynamic", False), t.epilogue, t.format.scaled
    as_given = t.kind in ("glu", "plain", "quant") and not (epilogue.columnwise or epilogue.amax)
    joins = t.joins and as_given and problem["aligned"] and not dynamic
    # Early blocks go wherever there is room, and two on one multiprocessor would each run at half speed.
    over_half = (device.smem_bytes // 2 + 1024 - t.smem.stages_start) // t.smem.stage_bytes + 1
    stages = config["stages"], max(config["stages"], min(over_half, t.smem.most_stages))

    def launch(a: signature.Arguments, views: tuple[Any, ...] = ()) -> None:
        x, w, w_scale, out, dprob = views or (a.x, a.w, a.w_scale, a.out, a.dprob)
        # Each call has its own, as calls and replays of graphs may run at once on several streams.
        counter = x.new_zeros(1, dtype=torch.int32) if dynamic else None
        scales: Any = None
        if scaled:
            scales = (a.x_scale, w_scale, a.out_scale, a.columnwise, a.column_scale, a.amax)
        elif w_scale is not None:
            scales = (w_scale.data_ptr(),) if a.w_zero is None else (w_scale.data_ptr(), a.w_zero.data_ptr())
        routing = _NO_ROUTING
        if joins and (index := a.index) is not None:
            rows = 0 if a.sort is None else a.slot_rows.data_ptr()
            routing = index.data_ptr(), index.itemsize, index.shape[1], rows
        compiled(
            x,
            w,
            a.offsets,
            out,
            a.preact,
            None if a.bias is None else _small(a.bias),
            None if a.alpha is None else _small(a.alpha),
            None if a.prob is None else _small(a.prob),
            None if a.gather is None else _small(a.gather),
            a.constants and tuple(a.constants),
            a.act,
            dprob,
            scales,
            0 if counter is None else counter.data_ptr(),
            *routing,
            early := 1 if joins and a.early else 0,
            1 if joins and a.followed else 0,
            stages[early],
            *schedule,
        )

    if joins:
        vars(launch)["joins"] = True

    def with_steps(a: signature.Arguments) -> None:
        """For tensors that the kernel wants cleared or as other views, and for its partial sums."""
        (x, w), out, w_scale = strides.as_product(t.kind, a.x, a.w), a.out, a.w_scale
        if scaled:
            _, w_scale = strides.as_product(t.kind, a.x_scale, w_scale)
        if epilogue.columnwise:
            a.column_scale.fill_(1)  # The groups may need fewer blocks than there is room for.
        if epilogue.amax:
            a.amax.zero_()
        if epilogue.partial:
            out = out.new_empty((config["split"], *out.shape), dtype=torch.float32)
        sums = a.dprob.new_empty(-(-w.shape[1] // t.part_columns), len(out)) if epilogue.dprob else None
        stacked = out.flatten(0, 1) if epilogue.partial or t.kind == "wgrad" else out
        launch(a, (x, w, w_scale, stacked, sums))
        if epilogue.partial:
            a.out.copy_(out.sum(0))
        if sums is not None:
            torch.sum(sums, 0, out=a.dprob)

    direct: Launch = launch if as_given else with_steps
    return direct if problem["aligned"] else through_copies(direct, t, problem)

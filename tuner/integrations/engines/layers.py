"""From a model's config to the layers that an engine gives its kernel on one rank."""

import logging
import os
from typing import Any

from tuner.integrations.engines.engine import Engine
from tuner.integrations.engines.operator import EngineMoe
from tuner.integrations.models.files import read_files
from tuner.integrations.models.reading import opened
from tuner.integrations.models.sizes import text_config
from tuner.spec.problem import Problem

_log = logging.getLogger(__name__)


def read_layers(
    engine: Engine, model: str | os.PathLike[str], tp: int = 1, ep: int = 1, dequantize: bool = False
) -> list[Problem]:
    """One problem for each file, at one token and with no name for the device."""
    shapes = []
    with opened(model, dequantize, tp=tp, ep=ep) as read:
        for experts in read.experts:
            layer = read.on_one_rank(experts, tp, ep)
            shape = {name: getattr(layer, name) for name in ("experts", "top_k", "hidden", "width", "dtype")}
            shape |= {"ep": ep, "gated": experts.gated, "bias": layer.bias, "tokens": 1, "device_name": ""}
            if stored := read.quantisation_of(experts):
                if stored.format not in ("e4m3", "int4"):
                    stored.refuse(f"{engine.title}'s kernel is tuned in 16 bits, block FP8 and int4 only")
                shape |= {"weights": stored.format, "group": stored.group, "zero_points": stored.zero_points}
            shapes.append(shape)
            if engine.fuses_shared_experts and ep == 1 and (shared := _shared(model, experts.layer.width)):
                # Whether the engine runs them as routed experts depends on its options, so both are tuned.
                fused = {name: shape[name] + shared for name in ("experts", "top_k")}
                shapes.append({**shape, **fused, "shared": shared})
        if tp > 1 and ep > 1 and not engine.mixes_tp_and_ep:
            _log.warning(
                "%s never splits experts that it shares out: give only --ep, or only --tp", engine.title
            )
        by_file: dict[str, Problem] = {}
        for problem in map(EngineMoe(engine).problem, shapes):
            if by_file.setdefault(engine.file_name(problem), problem) != problem:
                _log.warning("two kinds of the model's layers read one file, which is tuned for the first")
    return list(by_file.values())


def _shared(model: str | os.PathLike[str], width: int) -> int:
    """The number of shared experts, which every token takes, if they are as wide as the routed ones."""
    config: dict[str, Any] = text_config(read_files(model).config)
    named = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
    widths = [config[name] for name in named if config.get(name)]
    count = config.get("n_shared_experts") or config.get("num_shared_experts") or (1 if widths else 0)
    return count if type(count) is int and count > 0 and all(one == width for one in widths) else 0

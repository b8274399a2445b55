"""From a model's `config.json` to the problems that its experts layers pose."""

import logging
import os
from dataclasses import replace
from importlib.util import find_spec

from tuner.integrations.models.quantisation import DEQUANTIZE
from tuner.integrations.models.reading import Model, opened
from tuner.integrations.models.sizes import Experts
from tuner.kernels.formats import gains_by_repacking
from tuner.kernels.fp8.format import BLOCK
from tuner.kernels.moe.shapes import Layer
from tuner.spec import registry
from tuner.spec.device import Device
from tuner.spec.errors import InputError, UnsupportedError
from tuner.spec.operator import Operator
from tuner.spec.problem import Field, Problem

_log = logging.getLogger(__name__)
DEFAULT_MAX_TOKENS = 32768
_EP_IMPLEMENTATION = Field("ep_implementation", str, choices=("auto", "all_to_all", "all_reduce"))
_SERVED = f"the layer serves mxfp4, nvfp4, int4 in groups, and 'fp8' in dynamic blocks of {BLOCK} × {BLOCK}"
_IMBALANCE = 2
"""In an all-to-all, a rank is tuned to receive up to this many times as many rows as it sends."""


def model_problems(
    model: str | os.PathLike[str],
    tp: int = 1,
    ep: int = 1,
    train: bool = False,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    dequantize: bool = False,
    ep_implementation: str = "auto",
) -> list[tuple[Operator, Problem]]:
    """What one rank runs of a model that is given as a file, a folder or a hub id."""
    Field("max_tokens", maximum=2**30).read(max_tokens)
    chosen = _EP_IMPLEMENTATION.read(ep_implementation)
    all_to_all = chosen == "all_to_all" or (chosen == "auto" and train and ep != 1 and _has_all_to_all())
    layers = read_layers(model, tp, ep, dequantize, all_to_all)
    if train and any(layer.fp8 for layer in layers):
        raise UnsupportedError(f"the layer has no backward in FP8: leave out --train, or {DEQUANTIZE}")
    calls = [call for layer in layers for call in layer.workload(max_tokens, train)]
    return [(op := registry.get(name), op.problem(shape)) for name, shape in calls]


def as_loaded(problems: list[tuple[Operator, Problem]], device: Device) -> list[tuple[Operator, Problem]]:
    """With their 4-bit weights repacked, if `from_pretrained` does so on this device."""
    if not gains_by_repacking(device):
        return problems
    return [(op, _repacked(op, problem)) for op, problem in problems]


def _repacked(op: Operator, problem: Problem) -> Problem:
    can_repack = "w_dtype" in problem and problem["aligned"]
    return op.problem({**problem, "w_repacked": True}) if can_repack else problem


def read_layers(
    model: str | os.PathLike[str],
    tp: int = 1,
    ep: int = 1,
    dequantize: bool = False,
    all_to_all: bool = False,
) -> list[Layer]:
    """The distinct layers that `moe_experts` runs on one rank."""
    with opened(model, dequantize, tp=tp, ep=ep) as read:
        refusals = [_refusal(read, experts) for experts in read.experts]
        if all(refusals):
            raise UnsupportedError(f"moe_experts does not run its experts, as {refusals[0]}: nothing to tune")
        for cause in dict.fromkeys(filter(None, refusals)):
            _log.warning("one kind of the model's experts runs transformers' own code, as %s", cause)
        served = [experts for experts, cause in zip(read.experts, refusals, strict=True) if not cause]
        layers = [_as_called(experts, read.on_one_rank(experts, tp, ep), all_to_all) for experts in served]
        stored = read.quantisation
        if stored and any(layer.format for layer in layers) and not stored.loads_packed:
            _log.warning(
                "from_pretrained does not give us these experts in %s, so the winners serve your own calls "
                "of moe_experts: %s", stored.format, DEQUANTIZE,
            )  # fmt: skip
    return list(dict.fromkeys(layers))


def _has_all_to_all() -> bool:
    if not find_spec("transformers"):
        return False
    from tuner.integrations.transformers.hook import HAS_ALL_TO_ALL

    return HAS_ALL_TO_ALL


def _refusal(model: Model, experts: Experts) -> str | None:
    """Why transformers' own code runs these experts, if so. A format that we cannot tune raises instead."""
    quantisation = model.quantisation_of(experts)
    if quantisation and quantisation.four_bits:
        if cause := quantisation.misfit(experts.layer.hidden, experts.layer.width):
            raise UnsupportedError(f"{cause}: {DEQUANTIZE}")
    elif quantisation:
        if (quantisation.format, quantisation.method) != ("e4m3", "fp8"):
            quantisation.refuse(_SERVED)
        if experts.scales_inputs:
            return "transformers replaces them for FP8"
        if experts.gated and experts.layer.width % BLOCK:
            return f"its gates and ups are not in whole FP8 blocks of {BLOCK}"
    return experts.refusal


def _as_called(experts: Experts, layer: Layer, all_to_all: bool) -> Layer:
    """The layer as the hook calls it, which for some models is with a row for each choice of an expert."""
    if experts.scales_inputs and layer.ep > 1:
        raise InputError("transformers does not share out this model's experts: leave out --ep")
    if experts.scales_inputs:
        return replace(layer, top_k=1, copies=layer.top_k)
    if all_to_all and layer.ep > 1:
        return replace(layer, top_k=1, ep=1, copies=_IMBALANCE * layer.top_k)
    return layer

"""At a layer's first call, has the kernels of its other token counts compiled."""

from dataclasses import replace
from typing import Any

from tuner.kernels.formats import REPACKED
from tuner.kernels.moe.shapes import Layer
from tuner.runtime import dispatch
from tuner.runtime.background import compile_ahead
from tuner.runtime.lists import members
from tuner.spec import registry
from tuner.spec.signature import Facts

_MOST_TOKENS = 32768
_prepared: set[object] = set()


def layer_of(call: Any, facts: Facts) -> Layer:
    layer = Layer(
        experts=facts["E"], top_k=facts["top_k"], hidden=facts["H"], width=facts["N"], dtype=facts["x.dtype"],
        activation=call.activation, layout=call.layout, bias=call.gate_up_bias is not None, ep=call.ep,
        fp8=facts["gate_up.dtype"] == "e4m3", listed=isinstance(call.gate_up, list),
    )  # fmt: skip
    if "format" not in facts:
        return replace(layer, transposed=members(call.gate_up)[0].stride(-1) != 1)
    return replace(
        layer, format=call.format, group=(facts["H group"], facts["N group"]),
        zero=call.gate_up_zero is not None, alpha=call.gate_up_alpha is not None,
        repacked=facts["gate_up.dtype"] == REPACKED,
    )  # fmt: skip


def prepare_token_counts(call: Any, facts: Facts) -> None:
    layer = layer_of(call, facts)
    index_dtype, train = facts["top_k_index.dtype"], facts.get("training", False)
    if (variant := (layer, index_dtype, train, call.x.device)) in _prepared:
        return
    _prepared.add(variant)
    # The calling thread compiles this call's kernels from the first on, so the others start from the last.
    calls = [*reversed(list(layer.calls(facts["tokens"], train))), *layer.workload(_MOST_TOKENS, train)]
    further = {"moe_sort": {"index_dtype": index_dtype}}
    shapes = [(registry.get(name), shape | further.get(name, {})) for name, shape in calls]
    compile_ahead(shapes, dispatch.describe(call.x.device))

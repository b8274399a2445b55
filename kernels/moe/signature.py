"""The arguments of the layer, and of its sort and its combine."""

from dataclasses import replace

from tuner.kernels.formats import REPACKED, packing_rules
from tuner.kernels.grouped.kinds import SIXTEEN_BITS
from tuner.kernels.grouped.signature import GATE_OPTIONS, SIZE_RULES, Operands
from tuner.spec.signature import Array, Option, Role, Signature

_SLOTS, _INDEX_TYPES = ("tokens", "top_k"), ("int64", "int32")
_RULES = SIZE_RULES | {"slots": lambda facts: facts["tokens"] * facts["top_k"]}
_ROUTING = (
    Array("offsets", ("E",), ("int32",), Role.RETURNED),  # where each expert's rows end
    Array("tokens", ("slots",), ("int32",), Role.RETURNED),  # the token of each row
    Array("rows", _SLOTS, ("int32",), Role.RETURNED),  # the row of each slot
)

SORT = Signature(
    "moe_sort",
    (Array("index", _SLOTS, _INDEX_TYPES), *_ROUTING),
    (Option("experts", "int"),),
    batch="tokens",
    derived=_RULES | {"E": lambda facts: facts["experts"]},
)
COMBINE = Signature(
    "moe_combine",
    (
        Array("y", ("tokens", "H"), SIXTEEN_BITS, through="rows"),
        Array("rows", _SLOTS, ("int32",)),
        Array("offsets", ("E",), ("int32",)),
        Array("weights", _SLOTS, ("fp32", "y.dtype"), optional=True),
        Array("out", ("tokens", "H"), ("y.dtype",), Role.RETURNED),
    ),
    (Option("early", "bool", False, keyed=False),),  # whether the previous kernel writes nothing but `y`
    batch="tokens",
)


def declare_layer(operands: Operands) -> Signature:
    """The layer on such weights. Those of 16 bits have the type of `x`, and all but FP8 have a backward."""
    floats, rules = ("fp32", "x.dtype"), _RULES
    gate_up = Array("gate_up", ("E", "2N", "H"), ("x.dtype",), listed=operands == "listed")
    down = Array("down", ("E", "H", "N"), ("gate_up.dtype",), listed=operands == "listed")
    options, further = [*GATE_OPTIONS, Option("ep", "int", 1)], []
    if operands == "e4m3":
        gate_up = replace(gate_up, formats=("e4m3",))
        further.append(Array("gate_up_scale", ("E", "2N/128", "H/128"), ("fp32",), any_strides=True))
        further.append(Array("down_scale", ("E", "H/128", "N/128"), ("fp32",), any_strides=True))
    else:
        saved = (*_ROUTING, Array("preact", ("slots", "2N"), ("x.dtype",), Role.RETURNED))
        further += [replace(array, when="training") for array in saved]
        options.append(Option("training", "bool", False))
    if operands == "w4":
        for name, (*leading, packed) in (("gate_up", gate_up.shape), ("down", down.shape)):
            scale = Array(f"{name}_scale", (*leading, f"{packed} scales"), ("scale type",), note="storage")
            further += [scale, replace(scale, name=f"{name}_zero", formats=("uint8",), optional=True)]
            further.append(Array(f"{name}_alpha", ("E",), floats, optional=True, any_strides=True))
        gate_up = Array("gate_up", ("E", "2N", "H bytes"), ("values type", REPACKED), note="storage")
        down = replace(gate_up, name="down", shape=("E", "H", "N bytes"))
        rules = rules | packing_rules(H="gate_up", N="down")
        options.append(Option("format", "str"))
    arrays = (
        Array("x", ("tokens", "H"), SIXTEEN_BITS),
        gate_up,
        down,
        Array("top_k_index", _SLOTS, _INDEX_TYPES),
        Array("top_k_weights", _SLOTS, floats),
        Array("gate_up_bias", ("E", "2N"), floats, optional=True, any_strides=True),
        Array("down_bias", ("E", "H"), floats, optional=True, any_strides=True),
        Array("out", ("tokens", "H"), ("x.dtype",), Role.RETURNED),
        *further,
    )
    name = "moe_experts" if operands == "bf16" else f"moe_experts_{operands}"
    shown_as = "moe_experts in FP8" if operands == "e4m3" else "moe_experts"
    return Signature(name, arrays, tuple(options), batch="tokens", derived=rules, shown_as=shown_as)

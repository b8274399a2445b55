"""The arguments of each kind of product. Checks, keys, inputs, results and padding all follow from these."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from tuner.kernels.formats import (
    REPACKED,
    ROW_FORMATS,
    packing_rules,
    require_whole_blocks,
    unpacked,
)
from tuner.kernels.fp8.format import BLOCK, blocks
from tuner.kernels.grouped.kinds import NAMES, SIXTEEN_BITS, preacts_per_column, weight_format
from tuner.spec.errors import InputError
from tuner.spec.problem import Problem
from tuner.spec.signature import Array, Facts, Option, Role, Signature


class Arguments(NamedTuple):
    """What every launch takes, with None for whatever its kind or its options leave out."""

    x: Any
    w: Any
    out: Any
    offsets: Any = None
    preact: Any = None
    bias: Any = None
    alpha: Any = None
    prob: Any = None
    gather: Any = None
    constants: Any = None
    act: Any = None
    dprob: Any = None
    x_scale: Any = None
    w_scale: Any = None
    out_scale: Any = None
    columnwise: Any = None
    column_scale: Any = None
    amax: Any = None
    w_zero: Any = None
    # With the rest, `moe.short` overlaps the layer's launches. Only those with the attribute `joins` read it.
    index: Any = None
    """The ids (tokens, top_k) of at most `FEW_SLOTS` slots, whose sort gives `offsets` and `gather`."""
    sort: Any = None
    """If that sort has yet to run, a function of this record that runs it. It also fills `slot_rows`."""
    slot_rows: Any = None
    early: Any = None
    """Whether the weights and the routing can be read at once, as the previous kernel leaves them alone."""
    followed: Any = None
    """Whether the next kernel is `early`, and so has a use for each multiprocessor that this one leaves."""


FEW_SLOTS = 32
"""The most slots that a product sorts for itself. A slot is one of a token's `top_k` choices."""
Operands = Literal["bf16", "listed", "e4m3", "scaled", "w4", "w4_by_n", "gathered_x", "gathered_dy"]
"""What tells the signatures of one kind apart.

Both operands have 16 bits, with the weights stacked or `listed`; or are e4m3; or are `scaled`, in the format
that an option names. Or only the weights have such a format, with their blocks along K or along N.
A weight gradient may have one of its operands gathered.
"""
GATE_OPTIONS = (
    Option("activation", "str"),
    Option("layout", "str"),
    Option("constants", "float[]?", keyed=False),
)


def _columns(facts: Facts) -> Any:
    count = preacts_per_column(facts.get("activation"))
    if facts["2N"] % count:
        raise InputError(
            f"each expert has {facts['2N']} weight rows, but needs an even number: N gates and N ups"
        )
    return facts["2N"] // count


def _blocks_of(label: str) -> Callable[[Facts], Any]:
    return lambda facts: blocks(facts[label])


SIZE_RULES = {"N": _columns, "2N": lambda facts: preacts_per_column(facts.get("activation")) * facts["N"]}
SIZE_RULES |= {f"{label}/128": _blocks_of(label) for label in ("K", "N", "2N", "H")}
_RULES = SIZE_RULES | {
    "row blocks": lambda facts: facts["rows"] // BLOCK + facts["E"],
    "result type": lambda facts: facts["out_dtype"] if "out_dtype" in facts else facts["x.dtype"],
    "quantised": lambda facts: facts["result type"] == "e4m3",
    "16-bit type": lambda facts: "bf16" if facts["quantised"] else facts["result type"],
}
_W_SHAPES = dict.fromkeys(NAMES, ("E", "N", "K")) | {
    "glu": ("E", "2N", "K"),
    "dglu": ("E", "K", "N"),
    "wgrad": ("rows", "N"),
    "dense": ("K", "N"),
}
_OUT_SHAPES = dict.fromkeys(NAMES, ("rows", "N")) | {"dglu": ("rows", "2N"), "wgrad": ("E", "N", "K")}
_X_NAMES, _W_NAMES = {"dglu": "dy", "dense": "a"}, {"wgrad": "dy", "dense": "b"}
"""What the public functions call `x` and `w`, where that differs."""


def _format_rules(operands: Operands, width: str) -> dict[str, Callable[[Facts], Any]]:
    """The further facts of a signature with the option `format`. `width` labels its result's columns."""
    if operands == "w4_by_n":
        return {"N": unpacked("N", "w"), "2N": SIZE_RULES["2N"]} | packing_rules(N="w")
    if operands == "w4":
        return packing_rules(K="w")

    def stored(facts: Facts) -> Any:
        if not facts["quantised"]:
            return facts[width]
        require_whole_blocks(facts["format"], "the width of a quantised result", facts[width])
        return facts[width] * ROW_FORMATS[facts["format"]].bits // 8

    result = {
        "quantised": lambda facts: facts["out_dtype"] not in SIXTEEN_BITS,
        "result type": lambda facts: facts["values type" if facts["quantised"] else "out_dtype"],
        "16-bit type": _RULES["16-bit type"],
        "out width": stored,
        "out scales": lambda facts: facts[width] // ROW_FORMATS[facts["format"]].block,
    }
    return {"K": unpacked("K", "x")} | packing_rules(K="x") | result


def _problem_fields(operands: Operands, facts: Facts) -> dict[str, Any]:
    """What a signature tells of its calls' problem: the inverse of `_operands_of`."""
    match operands:
        case "listed":
            return {"w_list": True}
        case "gathered_x" | "gathered_dy":
            return {"gathered": operands.removeprefix("gathered_")}
        case "w4" | "w4_by_n":
            along = "K" if operands == "w4" else "N"
            group = {"group": facts[f"{along} group"]} if facts["format"] == "int4" else {}
            repacked = facts["w.dtype"] == REPACKED
            return {"w_dtype": facts["format"], "w_major": along.lower(), "w_repacked": repacked, **group}
        case "e4m3" | "scaled":  # Only int8 may lie either way.
            dtype = facts.get("format", "e4m3")
            return {"dtype": dtype} if dtype == "int8" else {"dtype": dtype, "w_major": "k"}
    return {}


def _operand_arrays(kind: str, operands: Operands) -> tuple[list[Array], list[Array]]:
    """x and w, and their scales."""
    w = _W_SHAPES[kind]
    x = Array("x", ("rows", "K"), SIXTEEN_BITS, shown_as=_X_NAMES.get(kind))
    x = x if kind in ("wgrad", "dense") else replace(x, through="gather")
    weights = Array("w", w, ("x.dtype",), shown_as=_W_NAMES.get(kind), listed=operands == "listed")
    if operands in ("bf16", "listed"):
        return [x, weights], []
    if operands == "gathered_x":
        return [replace(x, through="gather"), weights], []
    if operands == "gathered_dy":
        return [x, replace(weights, through="gather")], []

    def scale(of: Array, shape: tuple[str, ...], element: str) -> Array:
        shown_as = f"{of.shown_as}_scale" if kind == "dense" else None
        return Array(
            f"{of.name}_scale", shape, (element,), through=of.through, any_strides=True, shown_as=shown_as
        )

    if operands == "e4m3":
        scales = (
            scale(x, ("rows", "K/128"), "fp32"),
            scale(weights, ("E", *(f"{label}/128" for label in w[1:])), "fp32"),
        )
        return [replace(x, formats=("e4m3",)), weights], list(scales)

    def counted(array: Array, unit: str) -> tuple[str, ...]:
        packed = "N" if operands == "w4_by_n" else "K"
        return tuple(f"{label} {unit}" if label == packed else label for label in array.shape)

    quantised = [x, weights] if operands == "scaled" else [weights]
    stored = ("values type",) if operands == "scaled" else ("values type", REPACKED)
    values = [replace(one, shape=counted(one, "bytes"), formats=stored, note="storage") for one in quantised]
    # Their strides shape the code, which reads the scales of a row together.
    further = [
        replace(scale(one, counted(one, "scales"), "scale type"), any_strides=False, note="storage")
        for one in quantised
    ]
    if operands == "scaled":
        return values, further
    return [x, *values], [*further, replace(further[0], name="w_zero", formats=("uint8",), optional=True)]


def _epilogue_inputs(kind: str) -> list[Array]:
    """What a product of grouped rows applies to its sums."""

    def small(name: str, *shape: str) -> Array:
        return Array(name, shape, ("fp32", "16-bit type"), optional=True, any_strides=True)

    factors = [small("alpha", "E"), small("prob", "rows")]
    if kind == "dglu":
        return [Array("preact", _OUT_SHAPES[kind], ("16-bit type",)), *factors]
    return [small("bias", *_W_SHAPES[kind][:2]), *factors]


def _result_arrays(kind: str, operands: Operands) -> list[Array]:
    """In the order that a call returns them."""

    def further(name: str, shape: tuple[str, ...], element: str, when: str | None = None) -> Array:
        return Array(name, shape, (element,), Role.RETURNED, when=when or f"return_{name}")

    out, width = _OUT_SHAPES[kind], _OUT_SHAPES[kind][-1]
    stored = ("rows", "out width") if operands == "scaled" else out
    role = Role.RETURNED if operands == "listed" else Role.WRITTEN
    arrays = [Array("out", stored, ("result type",), role, optional=True)]
    if operands == "e4m3":
        arrays.append(further("out_scale", ("rows", f"{width}/128"), "fp32", when="quantised"))
    if operands == "scaled" and kind != "dense":
        arrays.append(further("out_scale", ("rows", "out scales"), "scale type", when="quantised"))
    if kind == "glu":
        arrays.append(further("preact", ("rows", "2N"), "16-bit type"))
    if kind == "dglu":
        arrays += [further("dprob", ("rows",), "fp32"), further("act", ("rows", "N"), "16-bit type")]
    if operands == "e4m3":
        arrays.append(further("columnwise", out, "result type"))
        arrays.append(further("column_scale", ("row blocks", width), "fp32", when="return_columnwise"))
        arrays.append(further("amax", ("E",), "fp32"))
    return arrays


@cache
def declare(kind: str, operands: Operands) -> Signature:
    by_rows = kind not in ("wgrad", "dense")
    (arrays, scales), rules = _operand_arrays(kind, operands), _RULES
    options = [*GATE_OPTIONS] if kind in ("glu", "dglu") else []
    if kind != "dense":
        arrays.append(Array("offsets", ("E",), ("int32",)))
        options.append(Option("ep", "int", 1))
    if any(array.through for array in arrays):
        index = Array("gather", ("rows",), ("int32", "int64"), optional=by_rows, any_strides=True)
        arrays.append(replace(index, shown_as="dy_gather") if operands == "gathered_dy" else index)
    arrays += scales
    if operands in ("e4m3", "scaled"):
        options.append(Option("out_dtype", "str", "bf16"))
    if scales and operands != "e4m3":
        own = _format_rules(operands, width=_OUT_SHAPES[kind][-1])
        # Rules run in order, so those that the format replaces move behind the ones that they read.
        rules = {name: rule for name, rule in rules.items() if name not in own or name in SIZE_RULES} | own
        options.append(Option("format", "str"))
    if by_rows:
        arrays += _epilogue_inputs(kind)
    arrays += _result_arrays(kind, operands)
    options += [Option(one.when, "bool", False) for one in arrays if one.when == f"return_{one.name}"]
    rules = rules | {"fields": partial(_problem_fields, operands)}  # It comes last, as it reads the others.
    is_usual = operands == ("e4m3" if kind == "quant" else "bf16")
    name = NAMES[kind] if is_usual else f"{NAMES[kind]}_{operands}"
    shown_as = NAMES[kind] + {"e4m3": " in FP8", "scaled": " on quantised operands"}.get(operands, "")
    return Signature(
        name, tuple(arrays), tuple(options), batch="rows", derived=rules, record=Arguments, shown_as=shown_as
    )


def _operands_of(problem: Problem) -> Operands:
    if "gathered" in problem:
        return "gathered_x" if problem["gathered"] == "x" else "gathered_dy"
    if "w_dtype" in problem:
        return "w4" if problem["w_major"] == "k" else "w4_by_n"
    if problem["dtype"] in SIXTEEN_BITS:
        return "listed" if "w_list" in problem else "bf16"
    return "e4m3" if problem["dtype"] == "e4m3" else "scaled"


def facts_of(kind: str, problem: Problem) -> tuple[Signature, Facts]:
    """The signature of a problem's calls, and their facts."""
    facts = {"E": problem.get("experts", 1), "K": problem["k"], "N": problem["n"], "rows": problem["rows"]}
    facts |= {"x.dtype": problem["dtype"], "out_dtype": problem.get("out_dtype", problem["dtype"])}
    facts |= {"activation": problem.get("activation"), "group": problem.get("group")}
    facts |= {"w.dtype": REPACKED if "w_repacked" in problem else None}
    facts |= {f"return_{name}": problem.get(name, False) for name in Arguments._fields}
    signature = declare(kind, _operands_of(problem))
    return signature, signature.complete(facts | {"format": weight_format(problem)})


def results(kind: str, problem: Problem) -> tuple[str, ...]:
    """The arguments that a launch writes."""
    signature, facts = facts_of(kind, problem)
    return tuple(array.name for array in signature.results(facts))

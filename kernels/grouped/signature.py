"""The tensors of each kind of product. Checks, inputs, results and padding all follow from these tables.

Every launch takes the same `arguments`, with None for those that its kind or its options leave out.
"""

from collections.abc import Mapping
from typing import Any

from tuner.kernels.fp8.format import BLOCK, blocks

Constants = tuple[float, float, float, float]
"""Of `swiglu_clamped`: glu_alpha, linear_offset, and the clamp's lower and upper bound."""
DEFAULT_CONSTANTS: Constants = (1.702, 1.0, -7.0, 7.0)

_ARGUMENTS = (
    "x",
    "w",
    "offsets",
    "out",
    "preact",
    "bias",
    "alpha",
    "prob",
    "gather",
    "constants",
    "act",
    "dprob",
)
FP8_RESULTS = ("out_scale", "columnwise", "column_scale", "amax")
_FP8_ARGUMENTS = (*_ARGUMENTS, "x_scale", "w_scale", *FP8_RESULTS)

_ROW_GROUPS = {"x": ("rows", "K"), "offsets": ("E",), "alpha": ("E",), "prob": ("rows",), "gather": ("rows",)}


def _with_fp8(shapes: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    (_, *matrix), width = shapes["w"], shapes["out"][1]
    return shapes | {
        "x_scale": ("rows", "K/128"),
        "w_scale": ("E", *(f"{label}/128" for label in matrix)),
        "out_scale": ("rows", f"{width}/128"),
        "columnwise": ("rows", width),
        "column_scale": ("row blocks", width),
        "amax": ("E",),
    }


_PLAIN = {**_ROW_GROUPS, "w": ("E", "N", "K"), "bias": ("E", "N"), "out": ("rows", "N")}
SHAPES: dict[str, dict[str, tuple[str, ...]]] = {
    "glu": _with_fp8(
        {
            **_ROW_GROUPS,
            "w": ("E", "2N", "K"),
            "bias": ("E", "2N"),
            "out": ("rows", "N"),
            "preact": ("rows", "2N"),
        }
    ),
    "plain": _PLAIN,
    "quant": _with_fp8(_PLAIN),
    "dglu": _with_fp8(
        {
            **_ROW_GROUPS,
            "w": ("E", "K", "N"),
            "preact": ("rows", "2N"),
            "out": ("rows", "2N"),
            "act": ("rows", "N"),
            "dprob": ("rows",),
        }
    ),
    "wgrad": {"x": ("rows", "K"), "w": ("rows", "N"), "offsets": ("E",), "out": ("E", "N", "K")},
    "dense": {"x": ("rows", "K"), "w": ("K", "N"), "out": ("rows", "N")},
}
NAMES = {
    "glu": "grouped_gemm_glu",
    "plain": "grouped_gemm",
    "quant": "grouped_gemm_quant",
    "dglu": "grouped_gemm_dglu",
    "wgrad": "grouped_gemm_wgrad",
    "dense": "gemm",
}
PUBLIC_NAMES = {"dglu": {"x": "dy"}, "wgrad": {"w": "dy"}, "dense": {"x": "a", "w": "b"}}
DTYPES = dict.fromkeys(NAMES, ("bf16", "fp16")) | {
    "glu": ("bf16", "fp16", "e4m3"),
    "dglu": ("bf16", "fp16", "e4m3"),
    "quant": ("e4m3",),
}


def arguments(problem: Mapping[str, Any]) -> tuple[str, ...]:
    return _FP8_ARGUMENTS if problem["dtype"] == "e4m3" else _ARGUMENTS


def required(kind: str, dtype: str) -> tuple[str, ...]:
    """The inputs that no option leaves out."""
    return ("x", "w", "offsets") + ("preact",) * (kind == "dglu") + ("x_scale", "w_scale") * (dtype == "e4m3")


def results(problem: Mapping[str, Any]) -> tuple[str, ...]:
    """The arguments that a launch writes, in the order that a call returns them."""
    return (
        ("out",)
        + ("out_scale",) * (problem.get("out_dtype") == "e4m3")
        + tuple([name for name in ("preact", "dprob", "act") if problem.get(name)])
        + ("columnwise", "column_scale") * bool(problem.get("columnwise"))
        + ("amax",) * bool(problem.get("amax"))
    )


def element_type(name: str, dtype: str, out_dtype: str | None) -> str:
    """Of a floating-point argument. `out_dtype` is None unless the operands are FP8."""
    if name in ("x", "w"):
        return dtype
    if name in ("out", "columnwise"):
        return out_dtype or dtype
    if name in ("preact", "act", "bias"):
        return "bf16" if out_dtype == "e4m3" else out_dtype or dtype
    return "fp32"


def derived(known: Mapping[str, Any]) -> dict[str, Any]:
    """The size of every dimension that follows from these, among which are K and either N or 2N."""
    n = known["N"] if "N" in known else known["2N"] // 2
    size = {"N": n, "2N": 2 * n, **known}
    size.update({f"{label}/128": blocks(size[label]) for label in ("K", "N", "2N")})
    if "rows" in size and "E" in size:
        size["row blocks"] = size["rows"] // BLOCK + size["E"]
    return size


def sizes(problem: Mapping[str, Any]) -> dict[str, int]:
    return derived(
        {"E": problem.get("experts", 1), "K": problem["k"], "N": problem["n"], "rows": problem["rows"]}
    )


def live_rows(problem: Mapping[str, Any]) -> int:
    """The rows expected to belong to a group: under expert parallelism the rest are other ranks'."""
    return int(max(problem["rows"] // problem.get("ep", 1), 1))


def alignment(dtype: str) -> int:
    """Elements of the operands in 16 bytes, which K and N must be multiples of for the kernel."""
    return 16 if dtype == "e4m3" else 8


def contiguous_dimension(kind: str, name: str, w_major: str) -> int:
    labels = SHAPES[kind][name]
    if name != "w":
        return len(labels) - 1
    return next(index for index, label in enumerate(labels) if label.endswith(w_major.upper()))


def as_product(kind: str, x: Any, w: Any) -> tuple[Any, Any]:
    """Views of the two operands as x (rows, K) and w (groups or 1, weight rows, K) of x·wᵀ."""
    if kind == "wgrad":
        return w.T, x.T[None]
    if kind == "dense":
        return x, w.T[None]
    return x, w.mT if kind == "dglu" else w

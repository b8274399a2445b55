"""The tensors of each kind of product. Checks, inputs, results and padding all follow from these tables.

Every launch takes the same `ARGUMENTS`, with None for those that its kind or its options leave out.
"""

from collections.abc import Mapping
from typing import Any

Constants = tuple[float, float, float, float]
"""Of `swiglu_clamped`: glu_alpha, linear_offset, and the clamp's lower and upper bound."""
DEFAULT_CONSTANTS: Constants = (1.702, 1.0, -7.0, 7.0)

ARGUMENTS = (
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

_ROW_GROUPS = {"x": ("rows", "K"), "offsets": ("E",), "alpha": ("E",), "prob": ("rows",), "gather": ("rows",)}
SHAPES: dict[str, dict[str, tuple[str, ...]]] = {
    "glu": {
        **_ROW_GROUPS,
        "w": ("E", "2N", "K"),
        "bias": ("E", "2N"),
        "out": ("rows", "N"),
        "preact": ("rows", "2N"),
    },
    "plain": {**_ROW_GROUPS, "w": ("E", "N", "K"), "bias": ("E", "N"), "out": ("rows", "N")},
    "dglu": {
        **_ROW_GROUPS,
        "w": ("E", "K", "N"),
        "preact": ("rows", "2N"),
        "out": ("rows", "2N"),
        "act": ("rows", "N"),
        "dprob": ("rows",),
    },
    "wgrad": {"x": ("rows", "K"), "w": ("rows", "N"), "offsets": ("E",), "out": ("E", "N", "K")},
    "dense": {"x": ("rows", "K"), "w": ("K", "N"), "out": ("rows", "N")},
}
NAMES = {
    "glu": "grouped_gemm_glu",
    "plain": "grouped_gemm",
    "dglu": "grouped_gemm_dglu",
    "wgrad": "grouped_gemm_wgrad",
    "dense": "gemm",
}
PUBLIC_NAMES = {"dglu": {"x": "dy"}, "wgrad": {"w": "dy"}, "dense": {"x": "a", "w": "b"}}


def sizes(problem: Mapping[str, Any]) -> dict[str, int]:
    n = problem["n"]
    return {"E": problem.get("experts", 1), "K": problem["k"], "N": n, "2N": 2 * n, "rows": problem["rows"]}


def live_rows(problem: Mapping[str, Any]) -> int:
    """The rows expected to belong to a group: under expert parallelism the rest are other ranks'."""
    return int(max(problem["rows"] // problem.get("ep", 1), 1))


def results(problem: Mapping[str, Any]) -> tuple[str, ...]:
    """The arguments that a launch writes."""
    return ("out", *(name for name in ("preact", "dprob", "act") if problem.get(name)))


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

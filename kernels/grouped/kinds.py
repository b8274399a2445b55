"""The six kinds of product: their operators, types and activations, and the sizes that a problem implies."""

from collections.abc import Sequence

from tuner.kernels.formats import FOR_BOTH
from tuner.spec.problem import Problem

NAMES = {
    "glu": "grouped_gemm_glu",
    "plain": "grouped_gemm",
    "quant": "grouped_gemm_quant",
    "dglu": "grouped_gemm_dglu",
    "wgrad": "grouped_gemm_wgrad",
    "dense": "gemm",
}
"""The operator of each kind."""
SIXTEEN_BITS = ("bf16", "fp16")
DTYPES: dict[str, tuple[str, ...]] = {kind: SIXTEEN_BITS for kind in NAMES}
DTYPES |= {"quant": ("e4m3", *FOR_BOTH), "dense": (*SIXTEEN_BITS, "int8")}
DTYPES |= dict.fromkeys(("glu", "dglu"), SIXTEEN_BITS + DTYPES["quant"])
WITH_WEIGHTS = ("glu", "plain", "dglu")
"""The kinds whose 16-bit activations may meet weights in 4 bits, or in a list."""
EPILOGUE_VALUES = {"glu": 0.5, "plain": 1, "quant": 1, "dglu": 4, "wgrad": 1, "dense": 1}
"""For cost models: the values that the epilogue moves for each accumulator."""
ACTIVATIONS = ("swiglu", "swiglu_clamped", "gelu_tanh_glu", "gelu_glu", "relu2")
Constants = Sequence[float]
"""Of `swiglu_clamped`: glu_alpha, linear_offset, and the clamp's lower and upper bound."""
DEFAULT_CONSTANTS = (1.702, 1.0, -7.0, 7.0)


def preacts_per_column(activation: str | None) -> int:
    """A gate and an up, or one value where there is no gate. The size labelled 2N is then N."""
    return 1 if activation == "relu2" else 2


def weight_rows(kind: str, problem: Problem) -> int:
    """Of one expert. A GLU has a gate and an up for each of its N columns."""
    return int(problem["n"] * (preacts_per_column(problem["activation"]) if kind == "glu" else 1))


def weight_format(problem: Problem) -> str:
    return str(problem.get("w_dtype", problem["dtype"]))


def out_dtypes(dtype: str) -> tuple[str, ...]:
    """What scaled operands can give: 16 bits, or their own format. A row of int8 spans many tiles."""
    return SIXTEEN_BITS if dtype == "int8" else (*SIXTEEN_BITS, dtype)


def live_rows(problem: Problem) -> int:
    """The rows expected to belong to a group: under expert parallelism the rest are other ranks'."""
    return int(max(problem["rows"] // problem.get("ep", 1), 1))

"""Which implementation serves which architecture, dtype and option. `tuner ops` prints this."""

from tuner.spec.errors import UnsupportedError
from tuner.spec.problem import Problem
from tuner.spec.support import Support

MAX_EXPERTS = 32 * 32
MAX_ROWS = 2**30
MAX_COLS = 2**27
"""Row numbers, and byte offsets within a row, are 32-bit."""
_BLACKWELL_FORMATS = ("mxfp8", "mxfp4", "nvfp4", "fp4")


def refuse_format(option: str, value: object) -> None:
    """Raise for the number formats that no implementation serves."""
    if isinstance(value, str) and (name := value.strip().lower()) in _BLACKWELL_FORMATS:
        raise UnsupportedError(
            f"{option} is {name}, which is not implemented: MXFP8 and FP4 need a Blackwell GPU, and there is "
            "no kernel for one. Use e4m3 with float32 scales for blocks of 128, or a 16-bit type"
        )


def _few_experts(problem: Problem) -> bool:
    return bool(problem.get("experts", 1) <= MAX_EXPERTS)


def _halves_of(size: int, problem: Problem) -> bool:
    """Whether the ups start at a multiple of `size`, if they follow all the gates."""
    return problem.get("layout") != "halves" or problem["n"] % size == 0


PORTABLE = Support("torch")
_EXPERTS = f"up to {MAX_EXPERTS} experts"
_SIXTEEN_BITS = Support("cute", "sm_90a", ("bf16", "fp16"), _EXPERTS, _few_experts)
GROUPED = {
    "glu": (
        _SIXTEEN_BITS,
        Support(
            "cute",
            "sm_90a",
            ("e4m3",),
            f"{_EXPERTS}; with layout=halves, n is a multiple of 64",
            lambda problem: _few_experts(problem) and _halves_of(64, problem),
        ),
        PORTABLE,
    ),
    "dglu": (
        _SIXTEEN_BITS,
        Support(
            "cute",
            "sm_90a",
            ("e4m3",),
            f"{_EXPERTS}; with layout=halves and out_dtype=e4m3, n is a multiple of 128",
            lambda problem: (
                _few_experts(problem) and (problem["out_dtype"] != "e4m3" or _halves_of(128, problem))
            ),
        ),
        PORTABLE,
    ),
    "quant": (Support("cute", "sm_90a", ("e4m3",), _EXPERTS, _few_experts), PORTABLE),
    "plain": (_SIXTEEN_BITS, PORTABLE),
    "wgrad": (_SIXTEEN_BITS, PORTABLE),
    "dense": (Support("cute", "sm_90a"), PORTABLE),
}
ROWS = Support(
    "cute",
    "sm_80+",
    limits="up to 2^27 columns and 2^30 rows",
    within=lambda problem: problem["cols"] <= MAX_COLS and problem["rows"] <= MAX_ROWS,
)
POINTWISE = Support("cute", "sm_80+")
QUANTIZE = Support(
    "cute", "sm_80+", limits="cols is a multiple of 8", within=lambda problem: problem["cols"] % 8 == 0
)
SORT = Support(
    "cute", "sm_80+", limits="up to 2004 experts", within=lambda problem: problem["experts"] <= 2004
)
COMBINE = Support(
    "cute", "sm_80+", limits="top_k is at most 32", within=lambda problem: problem["top_k"] <= 32
)

"""The key of `grouped_gemm_glu`."""

from typing import Any

from tuner.spec.errors import InputError
from tuner.spec.problem import Field

Constants = tuple[float, float, float, float]
"""Of `swiglu_clamped`: glu_alpha, linear_offset, and the clamp's lower and upper bound."""
DEFAULT_CONSTANTS: Constants = (1.702, 1.0, -7.0, 7.0)


class ActivationField(Field):
    def read(self, given: object) -> Any:
        if given == "geglu":
            raise InputError(
                "activation 'geglu' has two readings: use 'gelu_tanh_glu' for u·gelu(g), or 'swiglu_clamped' "
                "for the clamped form of gpt-oss, which cuDNN calls geglu"
            )
        return super().read(given)


FIELDS = (
    Field("experts", maximum=2**16),
    Field("k", maximum=2**24),
    Field("n", maximum=2**24),
    Field("rows", minimum=0, maximum=2**30, bucketed=True),
    Field("dtype", str, "bf16", ("bf16", "fp16")),
    ActivationField("activation", str, "swiglu", ("swiglu", "swiglu_clamped", "gelu_tanh_glu")),
    Field("layout", str, "halves", ("halves", "interleaved", "blocks32")),
    Field("w_major", str, "k", ("k", "n")),
    *(Field(option, bool, False) for option in ("bias", "alpha", "prob", "gather", "preact")),
    Field("aligned", bool, True),
)


def normalize(problem: dict[str, Any]) -> None:
    if problem["layout"] == "blocks32" and problem["n"] % 32:
        raise InputError(f"layout 'blocks32' needs n to be a multiple of 32, but n is {problem['n']}")
    if problem["k"] % 8 or problem["n"] % 8:
        problem["aligned"] = False

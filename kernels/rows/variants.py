"""What sets the norms and softmax apart from each other."""

from dataclasses import dataclass

DTYPES = ("bf16", "fp16", "fp32")
ITEMSIZE = {"bf16": 2, "fp16": 2, "fp32": 4, "e4m3": 1, "e5m2": 1}
MAX_COLS = 2**27


@dataclass(frozen=True)
class Variant:
    statistic: str
    """`rms`, `layer` or `softmax`."""
    add: bool = False
    """Add a residual first, and write the sum back to it."""
    gemma: bool = False
    """Multiply by 1 + weight."""
    quant: bool = False
    """Divide by a scale and write FP8."""

    @property
    def weights(self) -> int:
        """How many vectors of a row's length it reads."""
        return {"softmax": 0, "rms": 1, "layer": 2}[self.statistic]

    @property
    def weight_names(self) -> tuple[str, ...]:
        return ("weight", "bias")[: self.weights]

    @property
    def in_place(self) -> bool:
        """Whether the result replaces `x`."""
        return self.add and not self.quant

    @property
    def outputs(self) -> tuple[str, ...]:
        """The arguments that it writes: the result, and then any new residual."""
        result = "x" if self.in_place else "out"
        return (result, "residual") if self.add else (result,)

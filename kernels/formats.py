"""The number formats of a product's operands: how each is stored, scaled and decoded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tuner.kernels.fp8.format import BLOCK
from tuner.spec.device import Device
from tuner.spec.dtypes import dtype_name, torch_dtype
from tuner.spec.errors import InputError
from tuner.spec.signature import Facts

REPACKED = "uint16"
"""The type of repacked 4-bit weights. Checkpoints use other types, so the two orders cannot be mixed up."""
RUN = 32
"""The weights of a row among which repacking moves bits."""
_REPACKING_ARCHS = ("sm_90a",)


@dataclass(frozen=True, kw_only=True)
class Format:
    bits: int
    scale: str | None = None
    """The type of the scales that multiply its values, if it has any."""
    block: int = 1
    """Values along a dimension that share a scale."""

    @property
    def alignment(self) -> int:
        """Values in 16 bytes."""
        return 128 // self.bits

    def spread(self, scales: Any, dim: int, size: int) -> Any:
        """The scale of each of `size` values along a dimension."""
        return scales.repeat_interleave(self.block, dim).narrow(dim, 0, size)

    def decode(self, values: Any, scales: Any, dims: tuple[int, ...] = (-1,)) -> Any:
        """A tensor in float32. Its blocks extend along `dims`."""
        for dim in dims:
            scales = self.spread(scales, dim, values.shape[dim])
        return values.float() * scales


@dataclass(frozen=True, kw_only=True)
class RowFormat(Format):
    """A format whose blocks lie within one row, and divide it. Of two values in a byte, the first is lower.

    A scale in uint8 is e8m0: the byte b stands for 2^(b − 127), and 255 for NaN.
    """

    element: str
    """The type of one value."""
    storage: str
    """The type of the tensor of values."""
    largest: float
    """The magnitude to which a block's largest value is scaled."""
    summary: str
    """How it is stored, in words that end an error."""

    def dequantise(self, values: Any, scales: Any, zeros: Any = None) -> Any:
        """Rows in float32. Only int4 has zero points, which are 8 unless they are given."""
        if dtype_name(values.dtype) == REPACKED:
            from tuner.kernels.repacking import restored

            values = restored(values, self.element)
        if self.bits == 4:
            values = nibbles(values)
        if self.element == "e2m1":  # The low three bits stand for 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
            size = values & 7
            quarters = (2 * size).where(size < 2, (2 + (size & 1)) << (size >> 1))
            values = quarters * (0.25 - 0.5 * (values >> 3))
        blocks = values.float().unflatten(-1, (scales.shape[-1], -1))
        if self.element == "int4":
            blocks = blocks - (8 if zeros is None else zeros[..., None])
        return (blocks * self.factors(scales)[..., None]).flatten(-2)

    def factors(self, scales: Any) -> Any:
        """The scales in float32."""
        return (scales.view(torch_dtype("e8m0")) if self.scale == "uint8" else scales).float()


def nibbles(packed: Any) -> Any:
    """The halves of the bytes along the last dimension, each in a byte of its own."""
    import torch

    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


_PAIRS = "the values lie two to a byte in uint8 or float4_e2m1fn_x2"
_POWERS = "each 32 share a scale in uint8 or float8_e8m0fnu"
ROW_FORMATS = {
    "mxfp8": RowFormat(
        bits=8, scale="uint8", block=32, element="e4m3", storage="e4m3", largest=448,
        summary=f"the values are float8_e4m3fn, and {_POWERS}",
    ),
    "mxfp4": RowFormat(
        bits=4, scale="uint8", block=32, element="e2m1", storage="uint8", largest=6,
        summary=f"{_PAIRS}, and {_POWERS}",
    ),
    "nvfp4": RowFormat(
        bits=4, scale="e4m3", block=16, element="e2m1", storage="uint8", largest=6,
        summary=f"{_PAIRS}, and each 16 share a scale in float8_e4m3fn",
    ),
    "int4": RowFormat(
        bits=4, scale="x.dtype", block=32, element="int4", storage="uint8", largest=7.5,
        summary="the values lie two to a byte in uint8 or eight to a word in int32, and each group of a "
        "multiple of 32 shares a scale of the activations' type, and any zero point in uint8",
    ),
    "int8": RowFormat(
        bits=8, scale="fp32", block=1, element="int8", storage="int8", largest=127,
        summary="the values are int8, and each row of x and of w has one scale in float32",
    ),
}  # fmt: skip
FOR_WEIGHTS = ("mxfp4", "nvfp4", "int4")
"""Those that go with 16-bit activations."""
FOR_BOTH = ("mxfp8", "mxfp4", "nvfp4", "int8")
"""Those that both operands of a product can have."""
E4M3 = Format(bits=8, scale="fp32", block=BLOCK)
FORMATS = {"bf16": Format(bits=16), "fp16": Format(bits=16), "e4m3": E4M3, **ROW_FORMATS}


def require_whole_blocks(name: str, label: str, size: Any, block: int | None = None) -> None:
    """`block` replaces the format's own, as the group of int4 does."""
    block = block or FORMATS[name].block
    if size % block:
        raise InputError(f"{label} is {size}, but in {name} it must be a multiple of {block}: pad it")


def gains_by_repacking(device: Device) -> bool:
    """The order is made for WGMMA. With other tensor cores, Triton takes it through shared memory."""
    return device.arch in _REPACKING_ARCHS


def require_whole_runs(label: str, size: Any) -> None:
    if size % RUN:
        raise InputError(
            f"{label} is {size}, but repacked weights need a multiple of {RUN}: use them as stored"
        )


def packing_rules(**arrays: str) -> dict[str, Callable[[Facts], Any]]:
    """For a signature with the option `format`: the facts of each dimension L that runs along the blocks.

    Each L is given with the array that is packed along it. The facts are `L bytes`, `L scales` and
    `L group`. Repacked weights count their bytes in pairs. Only int4 leaves the number of scales open.
    """

    def rules_of(label: str) -> dict[str, Callable[[Facts], Any]]:
        def size_in_bytes(facts: Facts) -> Any:
            require_whole_blocks(facts["format"], label, facts[label])
            if facts[f"{arrays[label]}.dtype"] == REPACKED:
                require_whole_runs(label, facts[label])
            return facts[label] * _format(facts).bits // _item_bits(facts, arrays[label])

        def scales(facts: Facts) -> Any:
            if facts["format"] == "int8":
                return 1
            return facts[label] // (facts["group"] if facts["format"] == "int4" else _format(facts).block)

        def group(facts: Facts) -> Any:
            size, count, block = facts[label], facts[f"{label} scales"], _format(facts).block
            if size and (not count or size % (count * block)):
                raise InputError(
                    f"{count} scales for {label}={size} values do not make groups of a multiple of {block}: "
                    f"give one for each 32, 64 or 128 along {label}"
                )
            return size and size // count

        return {f"{label} bytes": size_in_bytes, f"{label} scales": scales, f"{label} group": group}

    types = {
        "values type": lambda facts: ROW_FORMATS[facts["format"]].storage,
        "scale type": lambda facts: facts["x.dtype"] if facts["format"] == "int4" else _format(facts).scale,
        "storage": lambda facts: f"In {facts['format']} {ROW_FORMATS[facts['format']].summary}",
    }
    return types | {name: rule for label in arrays for name, rule in rules_of(label).items()}


def unpacked(label: str, array: str) -> Callable[[Facts], Any]:
    """The rule for a dimension that is known only from its bytes."""
    return lambda facts: facts[f"{label} bytes"] * _item_bits(facts, array) // _format(facts).bits


def _item_bits(facts: Facts, array: str) -> int:
    return 16 if facts[f"{array}.dtype"] == REPACKED else 8


def _format(facts: Facts) -> Format:
    return FORMATS[facts["format"]]

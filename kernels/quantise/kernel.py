"""The Triton kernel. A block takes one row, and reads it twice if it first needs a statistic of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tuner.kernels.common.triton import formats, fp8
from tuner.kernels.common.triton.memory import strided
from tuner.kernels.common.triton.program import Program, has_fp8, has_pdl
from tuner.kernels.formats import FORMATS
from tuner.kernels.quantise.signature import QuantiserArguments
from tuner.spec.device import Device


@dataclass(frozen=True)
class _Plan:
    format: str
    block: int
    chunk: int
    pdl: bool


class _Call(NamedTuple):
    """As in `QuantiserArguments`. Those that `formats.store` writes are a pointer and two strides."""

    out: Any
    scale: Any
    zero: Any
    x: Any
    gain: Any
    weight: Any
    residual: Any
    swizzled: Any
    normed: Any
    eps: float
    rows: int
    rows_per_gain: int
    width: int
    unused: None = None
    """Triton 3.6 forgets a stride of 1 unless a later field is None."""


@triton.jit
def _read(call, row, first, plan: tl.constexpr):
    """(1, chunk) of a row, with any residual added, and where they lie, and which of them exist."""
    columns = first + tl.arange(0, plan.chunk)[None, :]
    places, mask = row[:, None] * call.width + columns, columns < call.width
    values = tl.load(call.x + places, mask, 0.0).to(tl.float32)
    if call.residual is not None:
        values += tl.load(call.residual + places, mask, 0.0).to(tl.float32)
    return values, places, mask


@triton.jit
def _quantise(call, plan: tl.constexpr):
    if plan.pdl:
        gdc_wait()
        gdc_launch_dependents()
    FORMAT: tl.constexpr = plan.format
    CHUNK: tl.constexpr = plan.chunk
    row = tl.program_id(0).to(tl.int64) + tl.zeros((1,), tl.int64)
    live = row < call.rows
    if call.swizzled is not None and tl.program_id(0) >= call.rows:  # Further blocks pad the last tile.
        for first in range(0, call.width // plan.block, CHUNK):
            _store_scales(call, tl.zeros((1, CHUNK), tl.uint8), row, live, first, call.width // plan.block)
        return
    if call.weight is not None:
        squares = tl.zeros((1, CHUNK), tl.float32)
        for first in range(0, call.width, plan.chunk):
            values = _read(call, row, first, plan)[0]
            squares = tl.fma(values, values, squares)
        inverse_rms = tl.rsqrt(tl.sum(squares) / call.width + call.eps)
    if FORMAT == "int8":
        bits = tl.zeros((1, CHUNK), tl.int32)
        for first in range(0, call.width, plan.chunk):
            bits = tl.maximum(bits, fp8.magnitudes(_read(call, row, first, plan)[0]))
        largest = tl.max(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)
        row_scale = _at_least(largest * (1 / 127), tl.float32)
        formats.store(call.scale, row_scale, row, live, 0, 1)

    for first in range(0, call.width, plan.chunk):
        values, places, mask = _read(call, row, first, plan)
        if call.residual is not None:
            tl.debug_barrier()  # Several threads may have a value to read before one of them replaces it.
            tl.store(call.residual + places, values, mask)
        if call.weight is not None:
            columns = first + tl.arange(0, plan.chunk)[None, :]
            values *= inverse_rms * tl.load(call.weight + columns, columns < call.width, 0.0).to(tl.float32)
        if call.normed is not None:
            tl.store(call.normed + places, values, mask)
        if call.gain is not None:
            values *= tl.load(call.gain + row // call.rows_per_gain, live, 0.0)[:, None]
        if FORMAT == "int8":
            stored = _steps(values * formats.reciprocal(row_scale), 0, -127, 127).to(tl.int8)
        elif FORMAT == "int4":
            stored = _to_int4(call, values, row, live, first, plan)
        else:
            stored, scales = formats.quantise(values, FORMAT, plan.block)
            _store_scales(call, scales, row, live, first // plan.block, call.width // plan.block)
        PER: tl.constexpr = formats.per_byte(FORMAT)
        formats.store(call.out, stored, row, live, first // PER, call.width // PER)


@triton.jit
def _at_least(scales, DTYPE: tl.constexpr):
    """Scales in their stored type, raised to the least that the reference allows."""
    SMALLEST: tl.constexpr = 2.0**-24 if tl.float16 == DTYPE else 2.0**-126
    return tl.where(scales < SMALLEST, SMALLEST, scales).to(DTYPE)


@triton.jit
def _steps(values, zero, LOW: tl.constexpr, HIGH: tl.constexpr):
    """The nearest whole numbers plus the zero point, clamped. A NaN counts as 0."""
    return tl.minimum(tl.maximum(tl.where(values == values, formats.nearest(values), 0) + zero, LOW), HIGH)


@triton.jit
def _to_int4(call, values, row, live, first, plan: tl.constexpr):
    """Store the scales and any zero points of a chunk, and return its bytes."""
    blocks = values.reshape(1, plan.chunk // plan.block, plan.block)
    largest = tl.max(fp8.magnitudes(blocks), 2).to(tl.float32, bitcast=True)
    if call.zero is None:
        wanted = largest * (1 / 7.5)
    else:
        low = tl.minimum(tl.min(blocks, 2), 0.0)
        wanted = tl.where(largest == largest, (tl.maximum(tl.max(blocks, 2), 0.0) - low) * (1 / 15), largest)
    scales = _at_least(wanted, call.scale[0].dtype.element_ty)
    inverse = formats.reciprocal(scales.to(tl.float32))
    formats.store(call.scale, scales, row, live, first // plan.block, call.width // plan.block)
    if call.zero is None:
        zeros = tl.full(scales.shape, 8, tl.int32)
    else:
        zeros = _steps(-low * inverse, 0, 0, 15)
        formats.store(call.zero, zeros.to(tl.uint8), row, live, first // plan.block, call.width // plan.block)
    return formats.pack(_steps(blocks * inverse[:, :, None], zeros[:, :, None], 0, 15).reshape(1, plan.chunk))


@triton.jit
def _store_scales(call, scales, row, live, first, count):
    if call.scale is not None:
        formats.store(call.scale, scales, row, live, first, count)
    if call.swizzled is not None:
        row, block, tiles = row[:, None], first + tl.arange(0, scales.shape[1])[None, :], tl.cdiv(count, 4)
        places = (row // 128 * tiles + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
        scales = tl.where(block < count, scales, 0)
        tl.store(call.swizzled.to(tl.pointer_type(tl.uint8)) + places, scales, block < 4 * tiles)


def block_quantiser(
    name: str,
    device: Device,
    *,
    vary: bool = False,
    block: int | None = None,
    chunk: int = 1024,
    warps: int = 4,
) -> Callable[[QuantiserArguments], None]:
    """A launch that quantises to the format of this name. `block` replaces the format's own."""

    def program(pdl: bool) -> Program:
        plan = _Plan(name, block or FORMATS[name].block, chunk, pdl)
        hinted = ("x", "out", "weight", "residual", "normed", "width")
        # A fused multiply-add would round otherwise than the reference does.
        return Program(
            _quantise,
            plan,
            device,
            hinted=hinted,
            vary=vary,
            pdl=pdl,
            num_warps=warps,
            enable_fp_fusion=False,
        )

    dependent, alone, as_bytes = program(pdl=has_pdl(device)), program(pdl=False), not has_fp8(device)

    def known(tensor: Tensor | None) -> Any:
        """In a type that the compiler knows."""
        if as_bytes and tensor is not None and tensor.dtype == torch.float8_e4m3fn:
            return tensor.view(torch.uint8)
        return tensor

    def matrix(tensor: Tensor | None) -> Any:
        return tensor if tensor is None else (known(tensor), tensor.shape[-1], 1)

    def launch(args: QuantiserArguments) -> None:
        width = args.x.shape[-1]
        rows = args.x.numel() // width
        call = _Call(
            out=strided(known(args.out)) if args.out.dim() == 2 else matrix(args.out),
            scale=matrix(args.scale),
            zero=matrix(args.zero),
            x=args.x,
            gain=args.gain,
            weight=args.weight,
            residual=args.residual,
            swizzled=known(args.swizzled),
            normed=args.normed,
            eps=args.eps or 0.0,
            rows=rows,
            rows_per_gain=rows if args.gain is None else rows // args.gain.numel(),
            width=width,
        )
        blocks = rows if args.swizzled is None else rows + -rows % 128
        (alone if args.pdl is False else dependent)(args.x.device, blocks, call)

    return launch

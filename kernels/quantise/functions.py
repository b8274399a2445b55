"""The quantisers as users call them. The two that follow a norm have FlashInfer's arguments."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.common.copies import through_copies
from tuner.kernels.formats import ROW_FORMATS
from tuner.kernels.quantise import operators
from tuner.kernels.quantise.signature import SIGNATURES, swizzled_size
from tuner.runtime.function import Function, dispatched
from tuner.spec.config import Config
from tuner.spec.dtypes import torch_dtype
from tuner.spec.errors import InputError
from tuner.spec.implementation import Launch
from tuner.spec.signature import LEADING, Facts

_NVFP4_RANGE = 6 * 448
"""The largest value of e2m1 times the largest scale, which is in e4m3."""
_BY_SCALE_FORMAT = {"e4m3": "nvfp4", "ue8m0": "mxfp4"}


def quantize(
    x: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    alpha: Tensor | None = None,
    config: Config | None = None,
) -> tuple[Tensor, ...]:
    """`x` (..., K) in a format whose blocks run along K: its values, and their scales.

    int4 has a scale for each `group_size` values, 32 by default, and its zero points follow if asked for.
    In nvfp4 there follows the float32 `alpha` that multiplies each matrix of the last two dimensions. Unless
    it is given, it is the least that lets no scale overflow.
    """
    if not isinstance(format, str) or format not in ROW_FORMATS:
        raise InputError(
            f"format is {format!r:.60}: give one of {', '.join(ROW_FORMATS)}, or call quantize_fp8"
        )
    if format != "int4" and (group_size is not None or zero_points):
        raise InputError(f"group_size and zero_points are for int4, not {format}: leave them out")
    if group_size not in (None, 32, 64, 128):
        raise InputError(f"group_size is {group_size!r:.60}: give 32, 64 or 128")
    block = group_size or ROW_FORMATS[format].block
    if format != "nvfp4" and alpha is not None:
        raise InputError(f"alpha is for nvfp4, not {format}: leave it out")
    if format != "nvfp4" or not isinstance(x, Tensor) or not (x.dim() and x.is_floating_point()):
        return _QUANTIZE.run(x, None, format, block, bool(zero_points), config)
    matrices = x.shape[:-2]
    if alpha is None:
        alpha = _fitting_alpha(x.detach()) if x.numel() else x.new_ones(matrices, dtype=torch.float32)
    elif not isinstance(alpha, Tensor) or alpha.dtype != torch.float32 or alpha.shape not in ((), matrices):
        raise InputError(
            f"alpha must be a float32 tensor of shape () or {tuple(matrices)}, one for each matrix"
        )
    return *_QUANTIZE.run(x, alpha.reciprocal().flatten(), format, block, False, config), alpha


def _fitting_alpha(x: Tensor) -> Tensor:
    """A value that is not finite spoils its own block only, so a matrix with one gets 1."""
    largest = torch.linalg.vector_norm(x, torch.inf, (-2, -1)[-x.dim() :]).float()
    return torch.where(largest.isfinite() & (largest > 0), (largest / _NVFP4_RANGE).clamp(min=2.0**-126), 1.0)


def rmsnorm_fp4quant(
    input: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    enable_pdl: bool | None = None,
    *,
    config: Config | None = None,
) -> tuple[Tensor, ...]:
    """`rmsnorm` times `global_scale`, in FP4: the values, and a scale for each `block_size` of them."""
    layouts = {"swizzled" if is_sf_swizzled_layout else "scale": block_scale}
    options = {"weight": weight, "eps": float(eps), "pdl": enable_pdl, "config": config}
    return _after_norm(_RMSNORM, input, y_fp4, layouts, global_scale, block_size, scale_format, options)


def add_rmsnorm_fp4quant(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    output_both_sf_layouts: bool = False,
    block_scale_unswizzled: Tensor | None = None,
    enable_pdl: bool | None = None,
    y_out: Tensor | None = None,
    *,
    config: Config | None = None,
) -> tuple[Tensor, ...]:
    """residual += input, and `rmsnorm_fp4quant` of the sum. `y_out` receives the norm before it is scaled.

    With `output_both_sf_layouts` the scales are returned twice: swizzled, and then row by row.
    """
    layouts = {"swizzled" if is_sf_swizzled_layout or output_both_sf_layouts else "scale": block_scale}
    if output_both_sf_layouts:
        layouts["scale"] = block_scale_unswizzled
    elif block_scale_unswizzled is not None:
        raise InputError("block_scale_unswizzled is written only with output_both_sf_layouts=True: set that")
    options = {"weight": weight, "eps": float(eps), "pdl": enable_pdl, "config": config}
    options |= {"residual": residual, "normed": y_out}
    return _after_norm(_ADD_RMSNORM, input, y_fp4, layouts, global_scale, block_size, scale_format, options)


def _after_norm(
    function: Function,
    x: Tensor,
    out: Tensor | None,
    layouts: dict[str, Tensor | None],
    gain: Tensor | None,
    block: int,
    scale_format: str | None,
    options: dict[str, Any],
) -> tuple[Tensor, ...]:
    """Makes the results that are not given, and returns them all."""
    if block not in (16, 32):
        raise InputError(f"block_size is {block!r:.60}: give 16 or 32")
    if (format := _BY_SCALE_FORMAT.get(scale_format or ("e4m3" if block == 16 else "ue8m0"))) is None:
        raise InputError(f"scale_format is {scale_format!r:.60}: give 'e4m3' or 'ue8m0'")
    if gain is not None and format != "nvfp4":
        raise InputError("global_scale goes with scales in e4m3, as those in ue8m0 need none: leave it out")
    if not isinstance(x, Tensor) or not x.dim():
        raise InputError("input must be a tensor of shape (..., K)")
    (*leading, width), scale_type = x.shape, torch_dtype(str(ROW_FORMATS[format].scale))
    shapes = {"scale": (*leading, width // block), "swizzled": (swizzled_size(leading, width // block),)}
    scales = {
        name: x.new_empty(shapes[name], dtype=scale_type) if given is None else given
        for name, given in layouts.items()
    }
    values = x.new_empty((*leading, width // 2), dtype=torch.uint8) if out is None else out
    written = {name: _viewed(tensor, scale_type) for name, tensor in scales.items()}
    gain = gain.view(1) if isinstance(gain, Tensor) and not gain.dim() else gain
    function.run(
        x, out=_viewed(values, torch.uint8), gain=gain, format=format, block=block, **written, **options
    )
    return values.view(torch.float4_e2m1fn_x2) if out is None else out, *scales.values()


def _viewed(room: Any, dtype: torch.dtype) -> Any:
    """Room for results may have any type of one byte."""
    return (
        room.view(dtype) if isinstance(room, Tensor) and room.dtype != dtype and room.itemsize == 1 else room
    )


def _prepare(op: operators.Quantiser, call: Any, facts: Facts) -> Launch:
    if not call.x.numel():  # In int8 even an empty row has a scale.
        return lambda args: args.scale.fill_(1) if facts["format"] == "int8" else None
    given = {name for name, value in call._asdict().items() if isinstance(value, Tensor)}
    shape: dict[str, object] = {field.name: field.name in given for field in op.fields if field.kind is bool}
    shape |= {"rows": prod(facts[LEADING]), "cols": facts["K"], "dtype": facts["x.dtype"]}
    shape |= {"format": call.format, "block": call.block}
    if facts.get("zero_points"):
        shape["zero"] = True
    return through_copies(dispatched(op, shape, call.x.device, call.config), SIGNATURES[op.name], call)


_QUANTIZE, _RMSNORM, _ADD_RMSNORM = (
    Function(SIGNATURES[op.name], partial(_prepare, op))
    for op in (operators.QUANTIZE, operators.RMSNORM_FP4QUANT, operators.ADD_RMSNORM_FP4QUANT)
)

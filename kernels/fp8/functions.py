"""`quantize_fp8` as users call it."""

import json

import torch
from torch import Tensor

from tuner.kernels.fp8.format import blocks
from tuner.kernels.fp8.operators import QUANTIZE_FP8
from tuner.runtime.dispatch import Dispatcher
from tuner.runtime.torch_ops import config_text, define, empty, refuse_gradients
from tuner.spec.config import Config
from tuner.spec.dtypes import dtype_name
from tuner.spec.errors import InputError

_DISPATCHER = Dispatcher(QUANTIZE_FP8)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def quantize_fp8(x: Tensor, *, config: Config | None = None) -> tuple[Tensor, Tensor]:
    """`x` (..., K) in e4m3, and the float32 scales (..., ⌈K/128⌉) that multiply its blocks of 128."""
    if not isinstance(x, Tensor) or x.dim() == 0 or x.dtype not in _DTYPES:
        given = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise InputError(f"x is {given}: give a bfloat16, float16 or float32 tensor of shape (..., K)")
    refuse_gradients("quantize_fp8", x)
    forced = None if config is None else config_text(config)
    return _traced(x, forced) if torch.compiler.is_compiling() else _run(x, forced)


def _empty(x: Tensor, forced: str | None = None) -> tuple[Tensor, Tensor]:
    *leading, cols = x.shape
    return empty(x, (*leading, cols), torch.float8_e4m3fn), empty(x, (*leading, blocks(cols)), torch.float32)


def _run(x: Tensor, forced: str | None) -> tuple[Tensor, Tensor]:
    results = out, scale = _empty(x)
    if not x.numel():
        return results
    if x.dim() != 2:
        x, out, scale = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (x, out, scale))
    (rows, cols), (row_step, step) = x.shape, x.stride()
    if cols % 8 == 0 and (step != 1 or row_step % 8 or x.data_ptr() & 15):
        x = x.clone(memory_format=torch.contiguous_format)
    signature = ((rows - 1).bit_length(), cols, x.dtype, x.device, forced)
    launch = _DISPATCHER.launches.get(signature)
    if launch is None:
        shape = {"rows": rows, "cols": cols, "dtype": dtype_name(x.dtype)}
        launch = _DISPATCHER.plan(signature, shape, x.device, None if forced is None else json.loads(forced))
    launch(x, out, scale)
    return results


_traced = define("quantize_fp8(Tensor x, str? config) -> (Tensor, Tensor)", _run, _empty)

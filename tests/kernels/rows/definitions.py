"""The norms and softmax in float64, apart from the code under test, and ways to lay tensors out."""

import torch

from tuner import ops
from tuner.measure.compare import Expected

REDUCTIONS = [
    "rmsnorm",
    "gemma_rmsnorm",
    "fused_add_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "rmsnorm_quant",
    "fused_add_rmsnorm_quant",
    "layernorm",
    "softmax",
]
SCALE = 0.02


def normal(shape, device, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def agree(actual, wanted):
    assert Expected(wanted.float()).mismatch(actual) is None


def offset(tensor, by=1):
    """A copy that starts `by` elements into its buffer."""
    buffer = tensor.new_empty(tensor.numel() + by)
    return buffer[by:].view(tensor.shape).copy_(tensor)


def sliced(tensor, spare=8):
    """A copy with a gap after each row."""
    cols = tensor.shape[-1]
    return tensor.new_empty(*tensor.shape[:-1], cols + spare)[..., :cols].copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def define(name, x, residual, weight, bias, eps=1e-6):
    """The results of an operator: what it returns or writes first, then the new residual if it has one."""
    h = x.double() + (residual.double() if "add" in name else 0)
    if name == "softmax":
        powers = (h - h.amax(-1, keepdim=True)).exp()
        return [powers / powers.sum(-1, keepdim=True)]
    centred = h - h.mean(-1, keepdim=True) if name == "layernorm" else h
    result = centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    result = result * (weight.double() + ("gemma" in name)) + (bias.double() if name == "layernorm" else 0)
    return [result / (SCALE if "quant" in name else 1), h][: 1 + ("add" in name)]


def run(name, x, residual, weight, bias, out=None, **options):
    """The same results, from the public function."""
    function = getattr(ops, name)
    added = [residual] if "add" in name else []
    if "quant" in name:
        out = torch.empty(x.shape, dtype=torch.float8_e4m3fn, device=x.device) if out is None else out
        function(out, x, *added, weight, SCALE, **options)
        return [out, *added]
    if added:
        function(x, residual, weight, **options)
        return [x, residual]
    weights = {"softmax": [], "layernorm": [weight, bias]}.get(name, [weight])
    return [function(x, *weights, **options, **({} if out is None else {"out": out}))]


def arguments(shape, device, dtype=torch.bfloat16):
    """x, residual, weight and bias."""
    return [
        normal(size, device, dtype, seed) for seed, size in enumerate([shape, shape, shape[-1:], shape[-1:]])
    ]


def check(name, *tensors, **options):
    wanted = define(name, *tensors, options.get("eps", 1e-6))
    for actual, value in zip(run(name, *tensors, **options), wanted, strict=True):
        agree(actual, value)

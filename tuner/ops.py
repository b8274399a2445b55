"""The operators: tensors in, tensors out. Each call runs the config that is tuned for its shape and device."""

from tuner.kernels.grouped.function import grouped_gemm_glu
from tuner.kernels.rows.functions import (
    elementwise,
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    rmsnorm,
    rmsnorm_quant,
    rope,
    softmax,
)

__all__ = [
    "elementwise",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "grouped_gemm_glu",
    "layernorm",
    "rmsnorm",
    "rmsnorm_quant",
    "rope",
    "softmax",
]

"""The operators: tensors in, tensors out. Each call runs the config that is tuned for its shape and device."""

from tuner.kernels.grouped.function import grouped_gemm_glu

__all__ = ["grouped_gemm_glu"]

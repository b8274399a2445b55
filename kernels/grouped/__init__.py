"""Grouped GEMM for mixture-of-experts layers."""

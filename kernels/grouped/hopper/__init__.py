"""The grouped GEMM for sm_90a, in CuTe DSL.

The operands are swapped: weight rows are the M of a WGMMA, and a group's rows are its N. N may be any
multiple of 8, so each tile picks the instruction that fits its rows, and ragged groups waste little.
FP8 keeps the usual order, in which a thread needs the scales of only two rows in 64.
"""

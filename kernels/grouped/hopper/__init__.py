"""The grouped GEMM for sm_90a, in CuTe DSL.

One persistent, warp-specialised main loop serves all six products. A binary's `Traits` are a tile shape, an
operand format and an epilogue. Sizes, strides, `stages`, `band` and `dynamic` are run-time values, so one
binary serves every model and bucket. A new format is an entry in `parts.FORMATS` and a module in `loaders`.

The producer finds each tile with the `scheduler`, and fills the `ring` with TMA, or with `cp.async` for
gathered rows. The consumers multiply its stages, and store through the `buffered` or the `direct` epilogue.

The operands are swapped: weight rows are the M of a WGMMA, and a group's rows are its N. N may be any
multiple of 8, so the kernel holds a main loop for every multiple of 16, and each tile branches to the
narrowest that fits. A group then wastes 8 rows on average, where a fixed tile of 128 wastes 64. FP8 tiles
of 64 rows or more keep the usual order, in which a thread needs the scales of only two rows in 64.

A block waits for no other outside its cluster, so the grid need not fit at once, as in a green
context. Launches overlap: each waits for the previous kernel before it reads anything, and lets the next
be scheduled once its last loads are issued. In a short layer a product is told that its weights may be read
before that wait, and for the fewest tokens it does the `routing` too.
"""

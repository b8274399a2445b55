"""A Triton attention kernel with `@triton.autotune`, and what makes it tunable.

tuner sweep --op examples.triton_attention:ATTENTION --shape heads=32,kv_heads=8,queries=4096,keys=4096
"""

import math

import torch
import triton
import triton.language as tl

import tuner
from tuner.integrations.triton import TritonTunable

MASK_BLOCK = 128
"""The side of the square that one entry of a mask stands for. Every tile size divides it."""
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n}, num_warps=warps, num_stages=stages)
    for m in (64, 128, 32, 16)
    for n in (64, 128, 32, 16)
    for warps in (4, 8)
    for stages in (2, 3, 4, 1)
]


@triton.autotune(CONFIGS, key=["queries", "keys", "DIM", "CAUSAL"])
@triton.jit
def attention_kernel(
    Q, K, V, Out, Mask, q_strides, k_strides, v_strides, out_strides, mask_strides,
    heads, group, queries, keys, scale_log2,
    DIM: tl.constexpr, CAUSAL: tl.constexpr, MASK_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(queries, BLOCK_M)
    # Under a causal mask the last queries have the most work, so they start first.
    first_row = (tiles - 1 - tl.program_id(0) % tiles) * BLOCK_M
    batch = (tl.program_id(0) // tiles // heads).to(tl.int64)
    head = (tl.program_id(0) // tiles % heads).to(tl.int64)
    rows = first_row + tl.arange(0, BLOCK_M)[:, None].to(tl.int64)
    dims = tl.arange(0, DIM)[None, :].to(tl.int64)
    Q += batch * q_strides[0] + head * q_strides[1] + rows * q_strides[2] + dims * q_strides[3]
    K += batch * k_strides[0] + head // group * k_strides[1] + dims * k_strides[3]
    V += batch * v_strides[0] + head // group * v_strides[1] + dims * v_strides[3]
    q = tl.load(Q, rows < queries, 0.0)

    peak = tl.full([BLOCK_M], -1e30, tl.float32)  # Finite, so that a row with no key yet makes no NaN.
    total = tl.zeros([BLOCK_M], tl.float32)
    result = tl.zeros([BLOCK_M, DIM], tl.float32)
    end = tl.minimum(keys, first_row + BLOCK_M + keys - queries) if CAUSAL else keys
    for first in range(0, end, BLOCK_N):
        wanted = True
        if Mask is not None:
            at = first_row // MASK_BLOCK * mask_strides[0] + first // MASK_BLOCK * mask_strides[1]
            wanted = tl.load(Mask + at) != 0
        if wanted:
            cols = first + tl.arange(0, BLOCK_N).to(tl.int64)
            k = tl.load(K + cols[:, None] * k_strides[2], cols[:, None] < keys, 0.0)
            v = tl.load(V + cols[:, None] * v_strides[2], cols[:, None] < keys, 0.0)
            seen = cols[None, :] <= rows + (keys - queries) if CAUSAL else cols[None, :] < keys
            scores = tl.where(seen, tl.dot(q, tl.trans(k)) * scale_log2, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            result = tl.dot(weights.to(v.dtype), v, result * decay[:, None])
            peak = new_peak

    result /= tl.where(total == 0, 1.0, total)[:, None]
    Out += batch * out_strides[0] + head * out_strides[1] + rows * out_strides[2] + dims
    tl.store(Out, result.to(q.dtype), rows < queries)


class Attention(TritonTunable):
    name = "attention"
    function = attention_kernel
    fields = (
        tuner.Field("batch", default=1, bucketed=True),
        tuner.Field("heads"),
        tuner.Field("kv_heads"),
        tuner.Field("queries", bucketed=True),
        tuner.Field("keys", bucketed=True),
        tuner.Field("dim", default=128, choices=(16, 32, 64, 128, 256)),
        tuner.Field("dtype", str, "bf16", tuple(DTYPES)),
        tuner.Field("causal", bool, True),
        tuner.Field("sparse", bool, False),
    )
    checked_scenarios = ("strided",)

    def launch(self, kernel, q, k, v, causal, mask):
        (batch, heads, queries, dim), out = q.shape, q.new_empty(q.shape)
        kernel[lambda meta: (batch * heads * -(-queries // meta["BLOCK_M"]),)](
            q, k, v, out, mask, q.stride(), k.stride(), v.stride(), out.stride(),
            None if mask is None else mask.stride(), heads, heads // k.shape[1], queries, k.shape[2],
            math.log2(math.e) / math.sqrt(dim), DIM=dim, CAUSAL=causal, MASK_BLOCK=MASK_BLOCK,
        )  # fmt: skip
        return out

    def shape(self, q, k, v, causal, mask):
        if not (q.dim() == k.dim() == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]):
            raise ValueError("q must be (batch, heads, queries, dim), k and v (batch, kv_heads, keys, dim)")
        if not q.dtype == k.dtype == v.dtype:
            raise ValueError("q, k and v must have one dtype")
        blocks = _blocks(q.shape[2], k.shape[2])
        if mask is not None and (mask.shape, mask.dtype) != (blocks, torch.bool):
            raise ValueError(f"mask must be a bool tensor of shape {blocks}")
        sizes = dict(zip(("batch", "heads", "queries", "dim"), q.shape, strict=True))
        dtype = next((name for name in DTYPES if DTYPES[name] == q.dtype), str(q.dtype))
        options = {"dtype": dtype, "causal": causal, "sparse": mask is not None}
        return {**sizes, "kv_heads": k.shape[1], "keys": k.shape[2], **options}

    def normalize(self, problem):
        if problem["heads"] % problem["kv_heads"]:
            raise tuner.InputError("heads must be a multiple of kv_heads")

    def case(self, problem, scenario, tensors):
        def operand(name, heads, length, order):
            sizes = [problem[field] for field in ("batch", heads, length, "dim")]
            order = order if scenario == "strided" else (0, 1, 2, 3)
            stored = tensors.normal(name, [sizes[axis] for axis in order], DTYPES[problem["dtype"]])
            return stored.permute(order)  # Each order swaps two axes, so it is its own inverse.

        q = operand("q", "heads", "queries", (0, 2, 1, 3))
        k = operand("k", "kv_heads", "keys", (0, 1, 3, 2))
        v = operand("v", "kv_heads", "keys", (1, 0, 2, 3))
        mask = None
        if problem["sparse"]:
            draws = torch.rand(_blocks(q.shape[2], k.shape[2]), generator=tensors.generator("mask"))
            draws[:, 0] = 0  # Every query sees some keys, or there might be nothing to verify.
            mask = (draws < 0.5).to(tensors.device)
        return tuner.Case({"q": q, "k": k, "v": v, "causal": problem["causal"], "mask": mask})

    def reference(self, problem, args):
        q, k, v, causal, mask = args.values()
        rows, cols = (torch.arange(t.shape[2], device=q.device) for t in (q, k))
        seen = cols <= rows[:, None] + (len(cols) - len(rows) if causal else len(cols))
        if mask is not None:
            seen &= mask[rows[:, None] // MASK_BLOCK, cols // MASK_BLOCK]
        out, group = q.new_empty(q.shape, dtype=torch.float32), q.shape[1] // k.shape[1]
        for head in range(q.shape[1]):
            scores = q[:, head].float() @ k[:, head // group].float().mT / math.sqrt(q.shape[3])
            weights = scores.masked_fill_(~seen, -math.inf).softmax(-1).nan_to_num_(0)
            out[:, head] = weights @ v[:, head // group].float()
        return {"out": out}


def _blocks(queries: int, keys: int) -> tuple[int, int]:
    return -(-queries // MASK_BLOCK), -(-keys // MASK_BLOCK)


ATTENTION = Attention()


def attention(q, k, v, *, causal=False, mask=None, config=None):
    """softmax(q·kᵀ / √dim)·v, for q (batch, heads, queries, dim) and k, v (batch, kv_heads, keys, dim).

    Any strides will do. `causal` lines the last query up with the last key. `mask` says which blocks of
    128 queries by 128 keys count. A query that sees no key gives zeros.
    """
    return ATTENTION(q, k, v, causal, mask, config=config)

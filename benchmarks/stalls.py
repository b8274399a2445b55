"""How long a layer's calls block the host: from an empty kernel cache, and once all is compiled.

The targets are 50 ms for any call after the first, and 35 us for a usual one.

python -m benchmarks.stalls
"""

import os
import tempfile
import time
from functools import partial

import torch

from benchmarks.glu import host_us
from benchmarks.shapes import GLM_AIR
from tuner.ops import moe_experts

_, EXPERTS, TOP_K, HIDDEN, WIDTH = GLM_AIR
COUNTS = (7, 1, 3000, 48, 700, 20000, 2, 200, 13, 9000, 100, 1500, 25, 400, 5000, 4)


def main() -> None:
    like = {"device": "cuda", "dtype": torch.bfloat16}
    x = torch.randn(max(COUNTS), HIDDEN, **like)
    gate_up, down = (
        torch.zeros(EXPERTS, 2 * WIDTH, HIDDEN, **like),
        torch.zeros(EXPERTS, HIDDEN, WIDTH, **like),
    )
    weights, index = torch.rand(max(COUNTS), EXPERTS, device="cuda").topk(TOP_K)

    def blocked_ms(tokens: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        moe_experts(x[:tokens], gate_up, down, index[:tokens], weights[:tokens])
        return 1e3 * (time.perf_counter() - start)

    print(f"the first call: {blocked_ms(COUNTS[0]):.0f} ms")
    for label, pause in (("at once", 0), ("6 s later", 6)):
        time.sleep(pause)
        print(f"other counts, {label}, ms:", {tokens: round(blocked_ms(tokens), 1) for tokens in COUNTS[1:]})
    usual = {
        tokens: host_us(partial(moe_experts, x[:tokens], gate_up, down, index[:tokens], weights[:tokens]))
        for tokens in (1, 48, 300)
    }
    one = torch.zeros(8, device="cuda")
    print("a usual call, us:", {tokens: round(us, 1) for tokens, us in usual.items()}, end="; ")
    print(f"torch's add_: {host_us(partial(one.add_, 1)):.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["TUNER_CACHE_DIR"] = folder
        main()

"""The first call of an operator after `tuner build`: python -m benchmarks.first_call

It needs a GPU. Each call runs in a new process, once imports are done and the snapshot is read.
"""

import os
import subprocess
import sys
import tempfile

CALLS = {
    "grouped_gemm_glu": (
        "experts=128,k=2048,n=768,rows=8",
        "ones(8, 2048), ones(128, 1536, 2048), torch.full((128,), 8, dtype=torch.int32, device='cuda')",
    ),
    "rmsnorm": ("cols=4096,rows=2", "ones(2, 4096), ones(4096)"),
}
PROGRAM = """
import time, torch, tuner, tuner.ops
start = time.perf_counter()
import cutlass.cute, tvm_ffi
imports = time.perf_counter() - start
ones = lambda *shape: torch.ones(shape, dtype=torch.bfloat16, device="cuda")
args = {args}
tuner.refresh()
torch.cuda.synchronize()
start = time.perf_counter()
tuner.ops.{op}(*args)
torch.cuda.synchronize()
first = time.perf_counter() - start
assert tuner.cache_info().kept == 1, "no compiled kernel ran"
print(f"{op}: first call {{first * 1e3:.1f}} ms, after {{imports:.2f}} s to import the compiler's package")
"""


def main() -> None:
    for name in ("TUNER_URL", "TUNER_REVISION"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TUNER_CACHE_DIR=folder, TUNER_DB=f"{folder}/none.db")
        for op, (shape, args) in CALLS.items():
            subprocess.run([sys.executable, "-m", "tuner", "build", "--op", op, "--shape", shape], check=True)
            subprocess.run([sys.executable, "-c", PROGRAM.format(op=op, args=args)], check=True)


if __name__ == "__main__":
    main()

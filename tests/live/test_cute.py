"""`@tuner.autotune` on `@cute.jit` functions."""

import pytest
import torch

import tuner
from tuner.live import cute as live_cute
from tuner.live import pool, turns
from tuner.spec.device import H100

cutlass = pytest.importorskip("cutlass")
cute = pytest.importorskip("cutlass.cute")


class AsIfOnGpu(torch.Tensor):
    is_cuda = True


def test_the_examples_configs_compile_in_forks_of_this_process():
    from examples.cute_add import add

    op, args = (
        live_cute.CuteOperator("add", "0" * 16, (), []),
        (torch.ones(4, 256).as_subclass(AsIfOnGpu),) * 3,
    )
    fitting, too_tall = (
        live_cute.Compiled(
            op, add.__wrapped__, args, {}, {"threads": threads, "values": (1, 8)}, H100
        ).binary()
        for threads in [(4, 32), (8, 32)]
    )
    with turns.in_process():
        running = pool.started()
        assert running.finish(fitting) is None and b"add_kernel" in fitting.path.read_bytes()
        assert "assert" in running.finish(too_tall).error.lower()
        pool.close()


def test_a_call_that_cannot_be_tuned_runs_the_first_config_that_compiles(store, monkeypatch):
    from examples.cute_add import add

    def compile_and_load_nothing(op, kernel, arch, keep_loaded):
        binary = live_cute.compile_kernel(op, kernel, arch).read_bytes()
        return lambda *args: binary

    monkeypatch.setattr("tuner.live.call.describe", lambda where: H100)
    monkeypatch.setattr("tuner.live.gpu.is_capturing", lambda where: True)
    monkeypatch.setattr(live_cute, "load_kernel", compile_and_load_nothing)
    odd, too_narrow = (torch.ones(3, width).as_subclass(AsIfOnGpu) for width in (1024, 8))
    assert b"add_kernel" in add(odd, odd, odd)  # Only a tile of one row divides it.
    with pytest.raises(AssertionError, match="must divide"):
        add(too_narrow, too_narrow, too_narrow)


@pytest.mark.gpu
def test_the_example_is_tuned_and_then_fit_for_graphs_and_other_streams(store):
    from examples.cute_add import add

    a, b, out = torch.randn(3, 1028, 2048, device="cuda", dtype=torch.bfloat16)
    add(a, b, out)
    assert torch.equal(out, a + b)
    (winner,) = store.winners()
    assert winner.live["verified"] and winner.provenance.toolchain.startswith("cutlass-dsl")
    assert {trial.outcome for trial in store.trials(winner.key)} == {"ok", "compile_error"}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add(a, a, out=out)
    graph.replay()
    assert torch.equal(out, a + a) and store.revision() == 1


@cute.kernel
def step_kernel(x: cute.Tensor, amount: cutlass.Float32):
    at = cute.arch.block_idx()[0] * cute.arch.block_dim()[0] + cute.arch.thread_idx()[0]
    x[at] = x[at] + amount


@tuner.autotune(tuner.grid(threads=[32, 64, 128]), key=["x"])
@cute.jit
def step(
    x: cute.Tensor, amount: cutlass.Float32, nothing, twice: cutlass.Constexpr, threads: cutlass.Constexpr
):
    for _ in cutlass.range_constexpr(2 if twice else 1):
        step_kernel(x, amount).launch(grid=(cute.size(x) // threads, 1, 1), block=(threads, 1, 1))


@pytest.mark.gpu
def test_numbers_and_constants_reach_a_kernel_that_works_in_place():
    x = torch.zeros(256, device="cuda")
    for amount, twice in [(1.0, False), (2.0, False), (4.0, True)]:
        step(x, amount, None, twice)
    assert x.tolist() == [11] * 256


@pytest.mark.gpu
def test_cute_tensors_are_restored_too(store):
    compiled = {}

    @tuner.autotune(tuner.grid(threads=[32, 64]))
    def plain(x, threads):
        if threads not in compiled:
            compiled[threads] = cute.compile(step.__wrapped__, x, 1.0, None, False, threads)
        compiled[threads](x, 1.0, None)

    x = torch.zeros(256, device="cuda")
    plain(cute.runtime.from_dlpack(x))
    assert x.tolist() == [1] * 256 and store.winners()[0].live["verified"]

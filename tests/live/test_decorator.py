"""`@tuner.autotune` on plain functions."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tuner
from tests.live.chunks import CHUNKS, failures
from tuner.live import report, state


def test_the_fastest_config_wins_and_each_key_is_tuned_once(store):
    runs = []

    @tuner.autotune(configs=tuner.grid(pause=[0.002, 0.0], kind=[torch.float32]), key=["x", "factor"])
    def scale(x, factor=2, *, pause, kind):
        runs.append(pause)
        if pause:  # Even a sleep of no time gives up the core, on a busy host for milliseconds.
            time.sleep(pause)
        return x.to(kind) * factor

    assert scale(torch.ones(3)).tolist() == [2, 2, 2]
    runs.clear()
    scale(torch.zeros(3)), scale(x=torch.ones(3), factor=2)
    assert runs == [0, 0]
    scale(torch.ones(4)), scale(torch.ones(3), 3), scale(torch.ones(3).double())
    assert [winner.config for winner in store.winners()] == [{"pause": 0, "kind": "torch.float32"}] * 4
    assert scale(torch.ones(1), pause=0, kind=torch.int8).dtype == torch.int8
    with pytest.raises(tuner.InputError, match="pass every knob, or none"):
        scale(torch.ones(1), pause=0)


@pytest.mark.parametrize("fault", ["skips", "sometimes", "input", "second", "moves"])
def test_a_fast_wrong_config_never_wins(store, fault):
    count = itertools.count()

    @tuner.autotune(CHUNKS)
    def double(x, sums, chunk):
        bad, out = chunk == 16, torch.empty_like(x)
        if not bad:  # Even a sleep of no time may lose the core for longer than this.
            time.sleep(0.0003)
        end = -1 if bad and fault == "skips" else None
        torch.mul(x[:end], 2, out=out[:end])
        out[0] += bad and fault == "sometimes" and next(count) % 10 == 9
        x[0] += bad and fault == "input"
        wrong_sums = {"second": [1, 2, 0, 0], "moves": [-3, 3, 2, 1]}  # Both have the right total.
        sums.copy_(torch.tensor(wrong_sums[fault] if bad and fault in wrong_sums else [1, 2, 3, -3]))
        return out

    x = torch.arange(64.0)
    assert torch.equal(double(x, torch.zeros(4)), 2 * torch.arange(64.0)) and x[0] == 0
    assert failures(store) == {16: "wrong_result"}


def test_fast_wrong_configs_do_not_outvote_those_that_the_search_left_out(store):
    @tuner.autotune(tuner.grid(chunk=[2, 4, 8], other=range(6)), key=["x"])
    def double(x, chunk, other):
        if chunk != 8:
            time.sleep(0.0005)
        return x * (2 if chunk < 8 or len(x) % 8 == 0 else 3)

    double(torch.ones(32))
    assert store.winners()[0].config["chunk"] == 8  # The next length starts from this one's best.
    assert double(torch.ones(33)).tolist() == [2] * 33 and failures(store) == {8: "wrong_result"}


@pytest.mark.parametrize(("error", "failed"), [(0, {}), (1e-3, {16: "wrong_result"})])
def test_a_row_that_cancels_to_noise_leaves_the_configs_agreed(store, error, failed):
    @tuner.autotune(CHUNKS)
    def running_sums(x, chunk):
        sums = [x[:1] * 0]
        for block in x.split(chunk):
            sums.append(sums[-1][-1] + block.cumsum(0))
        sums[-1][-1] += error * (chunk == 16)
        return torch.cat(sums[1:])

    x = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))
    running_sums(torch.cat([x, -x]))
    assert store.winners()[0].live["verified"] and failures(store) == failed


@pytest.mark.parametrize(("error", "failed"), [(1, {}), (2, {16: "wrong_result"})])
def test_a_quantised_value_may_round_either_way(store, error, failed):
    @tuner.autotune(CHUNKS)
    def quantise(x, chunk):
        return x.to(torch.int8).index_add_(0, torch.tensor([0]), torch.tensor([error * (chunk == 16)]).char())

    with torch.inference_mode():
        quantise(torch.arange(120.0))
    assert failures(store) == failed


def test_rounding_is_judged_by_the_coarsest_type_of_the_call(store):
    @tuner.autotune(CHUNKS)
    def total(x, chunk):
        return sum(part.sum(0).float() for part in x.split(chunk))

    total(torch.randn(16, 256, generator=torch.Generator().manual_seed(0)).bfloat16())
    assert store.winners()[0].live["verified"] and not failures(store)


def test_a_signal_handlers_exception_is_the_programs_and_no_configs(store):
    def preempted(number, frame):
        raise TimeoutError

    @tuner.autotune(CHUNKS)
    def increment(x, chunk):
        x += 1
        if chunk == 4:
            signal.raise_signal(signal.SIGUSR1)

    x, before = torch.zeros(1), signal.signal(signal.SIGUSR1, preempted)
    try:
        with pytest.raises(TimeoutError):
            increment(x)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert x == 0 and not failures(store)


def test_threads_share_one_tuning(store):
    @tuner.autotune(CHUNKS, key=["x"])
    def increment(x, chunk):
        return x.add_(1)

    with ThreadPoolExecutor(4) as threads:
        assert [x.sum() for x in threads.map(increment, [torch.zeros(8) for _ in range(8)])] == [8] * 8
    assert store.revision() == 1


def test_without_memory_for_copies_the_first_config_runs_once(store, monkeypatch):
    monkeypatch.setattr(state, "free_bytes", lambda device: 0)
    increment = tuner.autotune(CHUNKS)(lambda x, chunk: x.add_(chunk))
    assert increment(torch.zeros(1)) == 2 and not store.winners()
    assert "no memory" in report.current().lines()[-1]


@pytest.mark.parametrize("holder", [dict, SimpleNamespace, make_dataclass("Batch", ["x", "causal"])])
def test_a_tensor_inside_a_key_counts_by_its_shape(store, holder):
    nothing = tuner.autotune(CHUNKS, key=["batch"])(lambda batch, chunk: 0)
    for size, causal in [(3, True), (3, True), (4, True), (3, False), (4, True)]:
        nothing(holder(x=torch.randn(size), causal=causal))
    assert store.revision() == 3


@pytest.mark.parametrize("kind", [int, float, complex, np.float32, np.int32, np.bool_])
def test_a_returned_number_is_checked(store, kind):
    assert tuner.autotune(CHUNKS)(lambda chunk: kind(chunk != 16))() == 1
    assert failures(store) == {16: "wrong_result"}


@pytest.mark.parametrize(
    ("right", "wrong"), [("\ud800a", "\ud800b"), (b"ab", b"abc"), ("a", ""), (2**70, 2**70 + 1), (1, 2**70)]
)
def test_so_are_text_bytes_and_huge_integers(store, right, wrong):
    assert tuner.autotune(CHUNKS)(lambda chunk: wrong if chunk == 16 else right)() == right
    assert failures(store) == {16: "wrong_result"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("returns", [False, True])
def test_a_warm_up_on_zeros_verifies_nothing(store, dtype, returns):
    @tuner.autotune(CHUNKS, key=["fill"])
    def write(out, fill, chunk):
        return torch.full((4,), fill).to(dtype) if returns else out[:4].fill_(fill)

    for fill in (-0.0, torch.nan, 2.0):
        write(torch.ones(8).to(dtype), fill)
    remarks = sorted((one.live["verified"], one.live["remark"]) for one in store.winners())
    assert remarks == [(False, "its results were all zero or NaN")] * 2 + [(True, "")]


@pytest.mark.filterwarnings("ignore")
def test_a_trace_records_no_trial(store):
    increment = tuner.autotune(CHUNKS)(lambda x, chunk: x + 1)
    traced = torch.jit.trace(lambda x: increment(x), torch.zeros(2), check_trace=False)
    assert traced(torch.ones(2)).tolist() == [2, 2] and not store.winners()


def test_a_factorys_functions_are_told_apart(store):
    def adding(amount):
        return tuner.autotune(CHUNKS)(lambda x, chunk: x + amount)

    assert [adding(amount)(torch.zeros(1)) for amount in (1, 2, 1)] == [1, 2, 1]
    assert store.revision() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": []}, "one or more dicts"),
        ({"configs": [4]}, "one or more dicts"),
        ({"configs": {"chunk": [1, 2]}}, "write @tuner.autotune"),
        ({"configs": [{"chnk": 1}]}, "no argument 'chnk': it has x, chunk"),
        ({"configs": CHUNKS, "key": ["size"]}, "no argument 'size'"),
        ({"configs": [{"chunk": lambda: 1}, {"chunk": lambda: 2}]}, "would both be stored"),
    ],
)
def test_a_faulty_declaration_is_refused_at_once(options, message):
    with pytest.raises(tuner.InputError, match=message):
        tuner.autotune(**options)(lambda x, chunk: x)


def test_the_kernel_that_a_triton_launch_returns_is_no_result(programs, store):
    program = """
        import functools, torch, triton, tuner
        from triton.backends.compiler import GPUTarget

        def idle(x):
            pass

        @functools.cache
        def compiled(warps):
            source = triton.compiler.ASTSource(triton.JITFunction(idle), {"x": "*fp32"})
            return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})

        @tuner.autotune([{"warps": 4, "block": 1}, {"warps": 4, "block": 2}, {"warps": 8, "block": 2}])
        def launch(x, warps, block):
            x += 1
            return compiled(warps)

        launch(torch.ones(2))
    """
    assert "0 configs found wrong" in programs.run(program).ok().err and store.winners()[0].live["verified"]

"""Triton kernels: in the interpreter, compiled for an H100 with no GPU, and on a GPU."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

import tuner
from tests.support.fixtures import require
from tuner.measure.clock import Clock
from tuner.measure.compiler import Binary, CompilePool
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.runtime.devices import describe
from tuner.spec import registry
from tuner.spec.device import H100
from tuner.spec.provenance import provenance, version

DOUBLE = "tests.support.triton_kernels:DOUBLE"
ATTENTION = "examples.triton_attention:ATTENTION"


@pytest.fixture(autouse=True)
def triton_cache(tmp_path, monkeypatch):
    require(find_spec("triton"), "triton")
    monkeypatch.setattr(registry, "_loaded", dict(registry._loaded))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return tmp_path / "triton"


def dispatch_doubles(where):
    from tests.support.triton_kernels import DOUBLE, PLAIN

    for size in (96, 48, 48):  # Untuned, the first config is pruned, and for 48 the second too.
        x = torch.randn(size, device=where)
        assert torch.equal(DOUBLE(x), 2 * x) and torch.equal(PLAIN(x), 2 * x)
    with pytest.raises(tuner.InputError, match="early_config_prune"):
        DOUBLE(x, config=next(iter(DOUBLE.configs(None, None))))


def attend(where):
    from examples.triton_attention import ATTENTION, attention

    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "dim": 16, "dtype": "fp16"}
    for queries, keys, causal, sparse in [
        (70, 150, True, False),
        (150, 33, True, True),
        (3, 260, False, True),
    ]:
        problem = ATTENTION.problem(dict(sizes, queries=queries, keys=keys, causal=causal, sparse=sparse))
        case = ATTENTION.case(problem, "strided", SeededTensors(where))
        assert ATTENTION.shape(*case.args.values()) == problem
        Verifier(ATTENTION, problem, case).check(case.call(ATTENTION))

    q, k, v = torch.randn(3, 1, 2, 140, 16).to(where, torch.float16)
    k, v = k[:, :1], v[:, :1]
    stock = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(attention(q, k, v, causal=True), stock, atol=3e-3, rtol=3e-3)
    first_only = torch.tensor([[True, False], [False, False]], device=where)
    out = attention(q, k, v, causal=True, mask=first_only)
    torch.testing.assert_close(out[:, :, :128], stock[:, :, :128], atol=3e-3, rtol=3e-3)
    assert not out[:, :, 128:].any()


@pytest.mark.skipif(
    version("triton").startswith("3.6."), reason="its interpreter cannot loop with a new NumPy"
)
def test_dispatch_and_the_attention_example_in_the_interpreter():
    """Triton reads the setting when it is imported, so this needs a process of its own."""
    code = "from tests.integrations.test_triton import *; dispatch_doubles('cpu'); attend('cpu')"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


def test_a_sweep_takes_the_autotune_configs_and_rejects_the_wrong_and_the_pruned(store, monkeypatch):
    op = registry.load(DOUBLE)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (result,) = tuner.sweep(op, "size=96", sampler="grid", device="cpu").results
    errors = {(t.config["BLOCK"], t.config["KIND"]): t.error for t in store.trials(result.key)}
    assert "early_config_prune" in errors[128, "fp32"] and "is wrong" in errors[32, "int32"]
    assert errors[32, "fp32"] is errors[16, "fp32"] is None
    assert tuner.lookup(op, arch="cpu", size=96).config == result.winner.config
    assert provenance(op).toolchain.endswith(f"triton {version('triton')}")


def sum_as_triton_would():
    from tests.support.triton_adapted import ASSERTED, HOOKED, RESET, SHRUNK

    for op in (ASSERTED, SHRUNK, HOOKED, RESET):
        assert op(torch.ones(20)).item() == 20, op.name
    assert HOOKED(torch.ones(20)).item() == 20
    assert RESET(torch.ones(20)).item() == 1020  # Triton zeroes only until a key's first launch.
    with pytest.raises(Exception, match="AssertionError"):
        ASSERTED(torch.ones(20), config=next(iter(ASSERTED.configs(None, None))))


def test_dispatch_follows_pruners_resets_and_static_asserts_as_triton_does():
    code = "from tests.integrations.test_triton import *; sum_as_triton_would()"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


def test_a_sweep_follows_pruners_resets_and_restores_as_triton_does(store, monkeypatch):
    ops = [registry.load(f"tests.support.triton_adapted:{name}") for name in ("SHRUNK", "RESET")]
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    shrunk, reset = (tuner.sweep(op, "size=20", sampler="grid", device="cpu").results[0] for op in ops)
    assert shrunk.winner.config["BLOCK"] == 32
    assert {trial.config["BLOCK"]: trial.error for trial in store.trials(reset.key)} == {64: None, 8: None}


def test_the_pool_compiles_for_a_gpu_that_is_not_there(triton_cache):
    def failure(reference, device=H100, **shape):
        op = registry.load(reference)
        problem = op.problem(shape)
        return pool.finish(Binary.of(op, op.ranked(op.bucket(problem), device)[0], problem, device))

    shape = {"heads": 4, "kv_heads": 2, "queries": 256, "keys": 256, "dim": 64}
    with CompilePool(120, 1) as pool:
        assert failure(ATTENTION, **shape) is None
        (ptx,) = triton_cache.rglob("attention_kernel.ptx")
        assert all(word in ptx.read_text() for word in (".target sm_90a", "wgmma", "cp.async"))
        assert (
            "shared memory" in failure(ATTENTION, replace(H100, name="small", smem_bytes=99), **shape).error
        )
        assert "early_config_prune" in failure(DOUBLE, size=96).error


def test_a_cpu_call_says_what_it_needs():
    with pytest.raises(tuner.InputError, match="TRITON_INTERPRET=1"):
        registry.load(DOUBLE)(torch.ones(128))


def test_a_cpu_sweep_without_the_interpreter_holds_nothing_against_the_configs(store):
    [result] = tuner.sweep(DOUBLE, "size=128", device="cpu").results
    assert "TRITON_INTERPRET=1" in result.error
    assert store.trials(result.key) == []


@pytest.mark.gpu
def test_dispatch_and_the_attention_example_on_a_gpu():
    dispatch_doubles("cuda")
    attend("cuda")


@pytest.mark.gpu
def test_a_launch_finds_what_the_pool_compiled(triton_cache):

    op, device = registry.load(ATTENTION), describe(torch.device("cuda"))
    problem = op.problem({"heads": 4, "kv_heads": 2, "queries": 512, "keys": 512})
    with CompilePool(120, 1) as pool:
        assert pool.finish(Binary.of(op, op.ranked(op.bucket(problem), device)[0], problem, device)) is None
    case = op.case(problem, "default", SeededTensors("cuda"))
    Verifier(op, problem, case).check(Clock("cuda").capture(case.call(op)))
    assert len(list(triton_cache.rglob("*.cubin"))) == 1

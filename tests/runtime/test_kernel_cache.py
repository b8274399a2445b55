import gc
import importlib
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tuner
from tests.support.scale import COMPILED, config, promote, winner
from tests.support.servers import python
from tuner.runtime import kernel_cache, target
from tuner.runtime.devices import find_device
from tuner.runtime.kernel_cache import LoadedKernels, compile_kernel, is_whole, load_kernel, object_path
from tuner.spec import registry
from tuner.spec.gpus import named

KERNEL = COMPILED.kernel(config(2), None, None)


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kernel_cache, "_loaded", LoadedKernels(1))


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that this process compiles."""
    real, seen = kernel_cache._compile, []
    monkeypatch.setattr(
        kernel_cache, "_compile", lambda kernel, *rest: seen.append(kernel) or real(kernel, *rest)
    )
    return seen


def test_memory_is_bounded_and_counted_but_keeps_what_dispatch_handed_out():
    cache = LoadedKernels(2)
    cache.put("captured", "its code", keep_loaded=True)
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda i: cache.get(str(i % 5), False) or cache.put(str(i % 5), "code", False), range(2000)
            )
        )
    info = cache.info()
    assert (info.hits + info.misses, info.size, info.kept) == (2000, 2, 1) and info.misses >= 5
    assert cache.get("captured", False) == "its code"


def test_threads_compile_once_and_share_one_kernel(compiles):
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda _: load_kernel(COMPILED, KERNEL, "sm_90a"), range(4)))
    assert len(compiles) == 1 and all(one is loaded[0] for one in loaded)
    hits = tuner.cache_info().hits
    assert load_kernel(COMPILED, KERNEL, "sm_90a") is loaded[0] and tuner.cache_info().hits == hits + 1


def test_processes_forked_during_a_compile_leave_one_good_file():
    code = """if True:
        import multiprocessing, os, threading
        from cutlass import cute
        from tests.support.scale import COMPILED, config
        from tuner.runtime import kernel_cache
        import filelock  # Its hooks for a fork then run before ours.

        def compile_(block):
            kernel_cache.compile_kernel(COMPILED, COMPILED.kernel(config(block), None, None), "sm_90a")

        def logged(kernel, *rest, real=kernel_cache._compile):
            os.write(1, f"{kernel.params}\\n".encode())
            compiling.set()
            return real(kernel, *rest)

        kernel_cache._compile, compiling = logged, threading.Event()
        racers = [threading.Thread(target=compile_, args=(4,))]
        racers += [multiprocessing.get_context("fork").Process(target=compile_, args=(2,)) for _ in range(3)]
        [(racer.start(), compiling.wait()) for racer in racers]
        print([racer.join() or racer.exitcode for racer in racers[1:]])
    """
    ran = python(code)
    assert sorted(ran.stdout.splitlines()) == ["(('value', 2),)", "(('value', 4),)", "[0, 0, 0]"], ran.stderr
    path = object_path(COMPILED, KERNEL, "sm_90a")
    assert is_whole(path) and {one.suffix for one in path.parent.iterdir()} <= {".o", ".lock"}


@pytest.mark.parametrize(
    "damage", [lambda whole: b"", lambda whole: whole[:999], lambda whole: whole[:99] + b"?" + whole[100:]]
)
def test_a_damaged_object_is_compiled_again(caplog, damage):
    path = compile_kernel(COMPILED, KERNEL, "sm_90a")
    path.write_bytes(damage(path.read_bytes()))
    assert callable(load_kernel(COMPILED, KERNEL, "sm_90a")) and is_whole(path)
    assert len(caplog.records) == 1 and "damaged" in caplog.text


def test_a_cache_that_cannot_be_written_still_gives_kernels(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, not a folder")
    for arch in ("sm_90a", "sm_80"):
        assert callable(load_kernel(COMPILED, KERNEL, arch))
    assert len(caplog.records) == 1


def test_after_a_build_no_winner_and_no_smaller_size_compiles(store, command, compiles, monkeypatch):
    promote(
        store,
        winner(2, op=COMPILED, gpu="H100"),
        winner(4, op=COMPILED, gpu="H200"),
        winner(name="theirs", gpu="H100"),
    )
    promote(store, winner(8, op=COMPILED, gpu="A100"))
    monkeypatch.delitem(registry._loaded, COMPILED.name, raising=False)  # An earlier test may have loaded it.
    assert command("build", "--arch", "sm_90a", "--op", "rmsnorm", "--json").json()["kernels"] == 0
    build = ("build", "--arch", "sm_90a", "--json")
    assert command(*build).json()["unknown_ops"] == ["compiled", "theirs"]
    for compiled in (3, 0):
        built = command(*build, "--op", "tests.support.scale:COMPILED").json()
        assert (built["buckets"], built["kernels"], built["compiled"]) == (4, 3, compiled)
    monkeypatch.setattr("tuner.runtime.preload.describe", lambda where: named(None, "H200"))
    assert tuner.preload(COMPILED) == 4
    assert compiles == [] and tuner.cache_info().kept == 2
    promote(store, winner(2, op=COMPILED, gpu="H200"))
    tuner.refresh()
    assert compiles == [] and tuner.cache_info().kept == 3, "a refresh preloads the new winner"


@pytest.mark.gpu
def test_a_graph_survives_a_new_shape_during_capture_and_later_evictions(store):
    import torch

    promote(store, winner(4, op=COMPILED, gpu=torch.cuda.get_device_name(), arch=find_device().arch))
    out, graph, dispatcher = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), tuner.Dispatcher(COMPILED)
    with torch.cuda.graph(graph):
        dispatcher.plan("new", {"rows": 8}, out.device)(out)
    assert out.item() == 0
    dispatcher.launches.clear()
    for block in (2, 8):
        load_kernel(COMPILED, COMPILED.kernel(config(block), None, None), find_device().arch)(out)
    gc.collect()
    graph.replay()
    assert out.item() == 4


BUILDER = """
import cutlass
from cutlass import cute
from edited_helper import FACTOR

def build():
    @cute.jit
    def run(out: cute.Tensor):
        out[0] = FACTOR + 100.0

    space = cute.AddressSpace.generic
    return run, (cute.runtime.make_fake_compact_tensor(cutlass.Float32, (1,), memspace=space),)
"""


def test_a_binary_is_of_the_code_that_was_loaded(tmp_path, monkeypatch):
    """The kernel has host code only, so it runs without a GPU."""
    import torch

    def run(builder=None, helper=None, reload=True):
        for name, text in (("edited_builder", builder), ("edited_helper", helper)):
            text and (tmp_path / f"{name}.py").write_text(text)
            reload and monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        importlib.import_module("edited_builder")
        monkeypatch.setattr(kernel_cache, "_loaded", LoadedKernels(1))
        load_kernel(COMPILED, tuner.CuteKernel.of("edited_builder:build"), "sm_90a")(out := torch.zeros(1))
        return out.item()

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    assert run(BUILDER, "FACTOR = 2.0") == 102
    assert run(helper="FACTOR = 3.0") == 103
    shutil.rmtree(tmp_path / "cache")
    assert run(BUILDER.replace("100.0", "200.0"), "FACTOR = 4.0", reload=False) == 103
    assert not list((tmp_path / "cache").rglob("*.o"))
    assert run() == 204


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs x86's objdump"
)
def test_host_code_runs_on_any_cpu_of_its_kind():
    op, device = registry.get("rmsnorm"), named(None, "H100")
    problem = op.problem({"rows": 8, "cols": 4096})
    path = compile_kernel(
        op, op.kernel(op.ranked(op.bucket(problem), device)[0], problem, device), device.arch
    )
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    assert "xmm" in listing and not re.search(r":\tv[a-z]|[yz]mm", listing)


def test_the_key_has_the_cuda_flavour_and_the_instruction_set(monkeypatch):
    from cutlass._mlir._mlir_libs import _cutlass_ir

    assert f".cu{target.cuda_flavour()}." in _cutlass_ir.__file__
    monkeypatch.setattr(target, "driver_major", lambda: 12)
    assert target.cuda_flavour.__wrapped__() == 12
    paths = set()
    for flavour, instructions in ((12, "neon"), (13, "neon"), (13, "neon sve")):
        monkeypatch.setattr(target, "cuda_flavour", lambda flavour=flavour: flavour)
        monkeypatch.setattr(target, "instruction_set", lambda instructions=instructions: instructions)
        paths.add(object_path(COMPILED, KERNEL, "sm_90a"))
    assert len(paths) == 3


FIRST_LAUNCHES = """
import threading, torch, torch.cuda.green_contexts, tuner, tuner.ops
from cuda.bindings import driver

x, w = torch.ones(64, 256, dtype=torch.bfloat16).cuda(), torch.ones(1, 256, 256, dtype=torch.bfloat16).cuda()
offsets, out = torch.tensor([64], dtype=torch.int32).cuda(), torch.zeros_like(x)
torch.cuda.synchronize()
green = torch.cuda.green_contexts.GreenContext.create(num_sms=64, device_id=0)
green.set_context()
context = int(driver.cuCtxGetCurrent()[1])
tuner.ops.grouped_gemm(x, w, offsets, out=out)
assert int(driver.cuCtxGetCurrent()[1]) == context and (out == 256).all() and tuner.cache_info().kept == 1
green.pop_context()
out.zero_()
torch.cuda.synchronize()
thread = threading.Thread(target=lambda: tuner.ops.grouped_gemm(x, w, offsets, out=out))
thread.start()
thread.join()
assert (out == 256).all()
"""


@pytest.mark.gpu
def test_a_threads_first_launch_keeps_a_green_context_and_needs_none():
    if find_device().arch != "sm_90a":
        pytest.skip("only the Hopper kernel encodes TMA descriptors")
    ran = python(FIRST_LAUNCHES)
    assert ran.returncode == 0 and "does not" not in ran.stderr, ran.stderr

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import tuner
from tests.support.scale import COMPILED, config, promote, winner
from tests.support.servers import python
from tuner.runtime import kernel_cache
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
    cache.put("captured", "its code", for_good=True)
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

        def compile_(block):
            kernel_cache.compile_kernel(COMPILED, COMPILED.kernel(config(block), None, None), "sm_90a")

        def logged(kernel, *rest, real=kernel_cache._compile):
            os.write(1, f"{kernel.params}\\n".encode())
            return real(kernel, *rest)

        kernel_cache._compile = logged
        racers = [threading.Thread(target=compile_, args=(4,))]
        racers += [multiprocessing.get_context("fork").Process(target=compile_, args=(2,)) for _ in range(3)]
        [racer.start() for racer in racers]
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

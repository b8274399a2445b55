"""Programs under the drop-in, in Triton's interpreter."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from numpy.lib import NumpyVersion

from tests.support.fixtures import require
from tuner.spec.provenance import version

pytestmark = pytest.mark.skipif(
    version("triton").startswith("3.6.") and NumpyVersion(version("numpy")) >= "2.4.0",
    reason="Triton 3.6's interpreter needs an older NumPy",
)

PRELUDE = """
    import os, sys, time, torch
    from tuner.integrations.triton import enable

    enable()
    import triton, triton.language as tl

    def autotuned(*blocks, hook=None, **options):
        configs = [triton.Config({"BLOCK": one}, pre_hook=hook) for one in blocks]
        return triton.autotune(configs, ["size"], **options)

    def blocks(meta):
        return (triton.cdiv(meta["size"], meta["BLOCK"]),)

    @triton.jit
    def increment(x, size, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, at < size) + (1.01 if BLOCK == 128 else 1), at < size)

    def check(kernel, size=100):
        x = torch.zeros(size)
        kernel[blocks](x, size)
        assert x.tolist() == [1] * size, x
"""
FOUR = "check(autotuned(16, 32, 64, 128)(increment))"


def outcomes(store, op="program.increment", at=0):
    return {trial.config["BLOCK"]: trial.outcome.value for trial in store.trials(store.searched(op=op)[at])}


def test_a_kernel_is_tuned_once_with_its_writes_undone_and_a_wrong_config_found(programs, store, command):
    first = programs.run(PRELUDE, FOUR).ok()
    assert "0 kernels served" in first.err and "1 tuned" in first.err and "1 config found wrong" in first.err
    assert "wrong: program.increment dtypes=fp32 size=100: BLOCK=128" in first.err
    assert outcomes(store) == {16: "ok", 32: "ok", 64: "ok", 128: "wrong_result"}
    (winner,) = store.winners()
    assert winner.live["verified"] and winner.provenance.toolchain == f"triton {version('triton')}"

    moved = programs.run(
        "# A comment.\n\n", PRELUDE.replace("        at = ", "        # Another.\n        at = "), FOUR
    ).ok()
    assert "1 kernel served" in moved.err and "0 tuned" in moved.err and store.revision() == 1
    assert "program.increment" in command("show").out + command("history").out
    explained = command("explain", "--op", "program.increment", "--shape", "size=100", "--arch", "cpu")
    assert "verified" in explained.out and "wrong_result=1" in explained.out, explained.err


SUMS = """
    def slow_but_for_128(arguments):
        time.sleep(0.02 * (arguments["BLOCK"] != 128))

    @autotuned(16, 32, 64, 128, hook=slow_but_for_128, reset_to_zero=["total"])
    @triton.jit
    def accumulate(x, total, size, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(total + at, tl.load(x + at, at < size) * (2 if BLOCK == 128 else 1), at < size)

    total = torch.zeros(8)
    for fill in map(float, os.environ["FILLS"].split()):
        accumulate[blocks](torch.full((8,), fill), total, 8)
        assert list(accumulate.cache.values()) == [accumulate.best_config]
    print(total[0].item(), accumulate.best_config.kwargs["BLOCK"] == 128)
"""


@pytest.mark.parametrize("runs", [["0 0 1 1 1"], ["0 0", "1 1 1"], ["0", "0 1 1 1"]])
def test_a_wrong_config_that_won_a_warm_up_meets_no_real_values(programs, store, runs):
    *warm_ups, last = (programs.run(PRELUDE, SUMS, FILLS=fills).ok() for fills in runs)
    assert all(one.out.split() == ["0.0", "True"] for one in warm_ups)
    assert last.out.split() == ["3.0", "False"] and "1 config found wrong" in last.err
    assert store.revision() == 2 and store.winners()[0].live["verified"]
    assert "0 tuned" in programs.run(PRELUDE, SUMS, FILLS="0 1").ok().err


@pytest.mark.parametrize("memory", ["", "from tuner.live import state; state.free_bytes = lambda device: 0"])
def test_a_tuning_after_the_warm_up_resets_nothing(programs, memory):
    program = f"""
        {memory}
        accumulate[blocks](torch.ones(8), total := torch.full((8,), 5.0), 8)
        print(total[0].item())
    """
    right = SUMS.replace("(2 if BLOCK == 128 else 1)", "1")
    assert programs.run(PRELUDE, right, program, FILLS="0").ok().out.split()[-1] == "6.0"


def test_only_a_new_config_is_timed_and_a_changed_helper_starts_afresh(programs, store):
    Path("helpers.py").write_text(
        "import triton, triton.language as tl\n@triton.jit\ndef one():\n    return 1\n"
    )
    prelude = PRELUDE.replace("else 1)", "else helpers.one())").replace(
        "import triton,", "import helpers, triton,"
    )
    programs.run(prelude, "check(autotuned(16, 32)(increment))").ok()
    for _ in range(2):
        programs.run(prelude, "check(autotuned(16, 32, 128)(increment))").ok()
        assert [trial.config["BLOCK"] for trial in store.trials(store.searched()[0])][2:] == [128]
    assert outcomes(store)[128] == "wrong_result"
    Path("helpers.py").write_text(
        "import triton, triton.language as tl\n@triton.jit\ndef one():\n    return 2 - 1\n"
    )
    assert "1 tuned" in programs.run(prelude, "check(autotuned(16, 32)(increment))").ok().err


def test_scratch_partial_sums_and_writes_beside_a_view_condemn_no_config(programs, store):
    program = """
        @autotuned(16, 32, 64, 128, 256, reset_to_zero=["sums"], restore_value=["spare"])
        @triton.jit
        def double(x, first, scratch, spare, sums, size, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(x + at, at < size, 0.0)
            tl.atomic_add(first + at, 2 * values, at < size)
            tl.store(scratch, BLOCK)
            tl.store(sums + tl.program_id(0), tl.sum(values))
            if BLOCK > 16:
                tl.store(spare, 5)

        x, out, sums = torch.randn(60), torch.zeros(70), torch.ones(4)
        double[blocks](x, out[5:6], torch.zeros(1), torch.zeros(1), sums, 60)
        assert torch.equal(out[5:65], 2 * x) and not out[:5].any() and not out[65:].any()
        torch.testing.assert_close(sums.sum(), x.sum())
    """
    assert "0 configs found wrong" in programs.run(PRELUDE, program).ok().err
    (winner,) = store.winners()
    assert winner.live["verified"] and winner.live["remark"] == "its configs do not agree on scratch"


def test_tensors_behind_a_table_of_addresses_are_restored_and_compared(programs, store):
    program = """
        @autotuned(16, 32, 128)
        @triton.jit
        def each(table, size, BLOCK: tl.constexpr):
            for row in tl.static_range(2):
                increment(tl.load(table + row).to(tl.pointer_type(tl.float32)), size, BLOCK)

        rows = [torch.zeros(1 << 16) for _ in range(2)]
        each[blocks](torch.tensor([row.data_ptr() for row in rows]), 30)
        assert [row.sum() for row in rows] == [30, 30]
    """
    assert "BLOCK=128" in programs.run(PRELUDE, program).ok().err and store.winners()[0].live["verified"]


@pytest.mark.parametrize("argument", ["(x, 1)", "TensorDescriptor.from_tensor(x, [16])"])
def test_the_dtype_inside_a_tuple_or_descriptor_has_a_winner_of_its_own(programs, command, argument):
    program = f"""
        from triton.tools.tensor_descriptor import TensorDescriptor

        @autotuned(16, 32)
        @triton.jit
        def idle(held, size, BLOCK: tl.constexpr):
            pass

        x = torch.zeros(64, dtype=getattr(torch, os.environ["DTYPE"]))
        idle[blocks]({argument}, 64)
    """
    for dtype in ("float16", "float32"):
        assert "1 tuned" in programs.run(PRELUDE, program, DTYPE=dtype).ok().err
    assert all(f"dtypes={dtype} " in command("show").out for dtype in ("fp16", "fp32"))


@pytest.mark.parametrize("lack", ["agreement", "memory"])
def test_without_agreement_or_memory_it_does_what_triton_does(programs, store, command, lack):
    program = """
        if os.environ["LACK"] == "memory":
            import tuner.live.state
            tuner.live.state.free_bytes = lambda device: 0
        x = torch.zeros(100)
        autotuned(16, 128, restore_value=["x"])(increment)[blocks](x, 100)
        assert 1 <= x.min() == x.max() < 1.1
    """
    assert "unverified: program.increment" in programs.run(PRELUDE, program, LACK=lack).ok().err
    assert not store.winners()[0].live["verified"] and set(outcomes(store).values()) == {"ok"}
    assert "(unverified)" in command("show").out


def test_pruners_hooks_and_heuristics_behave_as_in_triton(programs):
    program = """
        calls = []

        def prune(configs, args, **kwargs):
            assert list(args) == ["x"] and kwargs["size"] == 20 and kwargs["STEP"] == 2
            clear = lambda named: named["x"].zero_()
            return [triton.Config({"BLOCK": one.kwargs["BLOCK"] // 2}, pre_hook=clear) for one in configs]

        @triton.heuristics({"STEP": lambda args: args["size"] // 10})
        @autotuned(
            16, 32, 64,
            prune_configs_by=dict(early_config_prune=prune, perf_model=lambda BLOCK, **_: -BLOCK, top_k=2),
            pre_hook=lambda args, reset_only=False: calls.append("reset" if reset_only else args["BLOCK"]),
            post_hook=lambda args, exception: calls.append(exception),
        )
        @triton.heuristics({"HALF": lambda args: args["BLOCK"] // 2})
        @triton.jit
        def add(x, size, BLOCK: tl.constexpr, STEP: tl.constexpr, HALF: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, 2 * HALF)
            tl.atomic_add(x + at, STEP, at < size)

        for _ in range(3):
            x = torch.full((20,), 7.0)
            add[blocks](x, size=20)
            assert x.tolist() == [2] * 20
        assert calls[-1] == "reset" and set(calls[:-1:2]) <= {16, 32} and not any(calls[1:-1:2])
        assert add.fn.cache == {(20, "torch.float32"): add.fn.best_config}
        print(len(calls))
    """
    assert int(programs.run(PRELUDE, program).ok().out) > 4
    assert int(programs.run(PRELUDE, program).ok().out) == 1


def test_it_takes_over_earlier_kernels_wrappers_and_subclasses(programs, store):
    program = """
        run, wrapped = triton.runtime.Autotuner.run, []
        triton.runtime.Autotuner.run = lambda *args, **kwargs: wrapped.append(1) or run(*args, **kwargs)

        class Independent(triton.runtime.Autotuner):
            def run(self, *args, **kwargs):
                self.nargs = dict(zip(self.arg_names, args))
                times = {one: self._bench(*args, config=one, **kwargs) for one in self.prune_configs(kwargs)}
                return self.fn.run(*args, **kwargs, **min(times, key=times.get).all_kwargs())

        kernel = autotuned(128, 16, 32)(increment)
        enable(), enable()
        check(kernel)
        check(Independent(increment, increment.arg_names, kernel.configs, ["size"], None, None), 300)
        assert wrapped == [1]
        kernel.cache[100, "torch.float32"] = kernel.configs[1]
        check(kernel)
        assert kernel.best_config is kernel.configs[1]
    """
    assert "2 tuned" in programs.run(PRELUDE.replace("    enable()\n", ""), program).ok().err


def test_a_config_that_kills_the_process_is_skipped_from_then_on(programs, store):
    program = """
        die = lambda args: args["BLOCK"] == 32 and os.abort()
        check(autotuned(16, 32, 64, hook=die)(increment), int(os.environ["SIZE"]))
    """
    assert programs.run(PRELUDE, program, SIZE="100").code == -signal.SIGABRT
    assert "skipped: program.increment" in programs.run(PRELUDE, program, SIZE="100").ok().err
    assert outcomes(store) == {16: "ok", 32: "crash", 64: "ok"}
    programs.run(PRELUDE, program, SIZE="9").ok()


def test_no_config_is_blamed_when_the_process_is_told_to_stop(programs, store):
    program = """
        stop = lambda args: args["BLOCK"] == 32 and os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        check(autotuned(16, 32, hook=stop)(increment))
    """
    assert programs.run(PRELUDE, program, SIGNAL=str(signal.SIGTERM.value)).code == -signal.SIGTERM
    programs.run(PRELUDE, program, SIGNAL="0").ok()
    assert outcomes(store) == {16: "ok", 32: "ok"}


def test_a_faulty_launch_raises_its_own_error_and_stores_nothing(programs, store):
    ended = programs.run(PRELUDE, "autotuned(16, 32)(increment)[lambda meta: 1 / 0](torch.zeros(4), 4)")
    assert ended.code == 1 and "ZeroDivisionError" in ended.err and store.searched() == []


def test_ranks_tune_a_key_once_and_a_stalled_one_holds_nobody_up(programs, store):
    for rank in [programs.start(PRELUDE, FOUR, RANK=str(rank)) for rank in range(3)]:
        assert rank().ok().err.startswith("tuner (rank ")
    assert store.revision() == 1 and len(store.trials(store.searched()[0])) == 4

    program = """
        import tuner.live.turns
        tuner.live.turns.STALLED_S = 0.2

        def meet(args):
            open(os.environ["RANK"], "w").close()
            while not (os.path.exists("0") and os.path.exists("1")):
                time.sleep(0.01)

        check(autotuned(16, 32, hook=meet)(increment))
    """
    for rank in [programs.start(PRELUDE, program, RANK=str(rank)) for rank in range(2)]:
        rank().ok()


def test_a_new_length_tries_only_its_neighbours_best(programs, store):
    program = """
        configs = [triton.Config({"BLOCK": block}, 2**warps) for block in (4, 64) for warps in range(5)]
        kernel = triton.autotune(configs, ["size"])(increment)
        check(kernel, 40), check(kernel, 44)
    """
    programs.run(PRELUDE, program).ok()
    first, second = (store.trials(key) for key in store.searched())
    best = min(first, key=lambda trial: trial.time_us).config
    assert (len(first), len(second)) == (10, 6) and best["BLOCK"] == 64
    assert [trial.config for trial in second[:2]] == [first[0].config, best]  # The default, and then that.


def test_nothing_is_timed_during_graph_capture(programs, store):
    program = """
        import tuner.live.gpu
        from unittest.mock import patch

        runs = []
        kernel = autotuned(16, 32, hook=runs.append)(increment)
        with patch("tuner.live.gpu.is_capturing", return_value=True):
            check(kernel)
        assert len(runs) == 1 and not kernel.cache
        check(kernel)
    """
    assert (
        "1 tuned" in (ended := programs.run(PRELUDE, program).ok()).err
        and "during graph capture" in ended.err
    )


def test_winners_travel_through_the_service_and_an_export(programs, service, command, tmp_path):
    client = service(str(tmp_path / "served.db"), publish_token="secret")
    url = str(client.base_url)
    programs.run(PRELUDE, FOUR, TUNER_URL=url, TUNER_PUBLISH_TOKEN="secret").ok()
    assert "program.increment" in client.get("/").text
    assert command("export", "winners.json", "--brief", "--db", tmp_path / "served.db").code == 0
    for source in (url, "winners.json"):
        assert "1 kernel served" in programs.run(PRELUDE, FOUR, TUNER_URL=source, TUNER_DB="none.db").ok().err
    assert not Path("none.db").exists()
    unpublished = {"TUNER_URL": url, "TUNER_DB": "own.db"}
    for said in ("1 tuned", "1 kernel served"):
        assert said in programs.run(PRELUDE, "check(autotuned(16, 32)(increment), 7)", **unpublished).ok().err


@pytest.mark.parametrize("news", ["values", "config"])
def test_what_one_machine_adds_to_a_winner_spares_the_next(programs, service, tmp_path, news):
    program = """
        def slow_but_for_16(arguments):
            time.sleep(0.02 * (arguments["BLOCK"] != 16))

        @autotuned(*map(int, os.environ["BLOCKS"].split()), hook=slow_but_for_16)
        @triton.jit
        def copy(x, out, size, BLOCK: tl.constexpr):
            at = tl.arange(0, BLOCK)
            tl.store(out + at, tl.load(x + at, at < size), at < size)

        copy[blocks](torch.full((8,), float(os.environ["FILL"])), torch.zeros(8), 8)
    """
    url = str(service(str(tmp_path / "served.db"), publish_token="secret").base_url)
    later = {"FILL": "1", "BLOCKS": "16 32 64"}
    first = later | ({"FILL": "0"} if news == "values" else {"BLOCKS": "16 32"})
    for machine, (inputs, said) in enumerate([(first, "1 tuned"), (later, "1 tuned"), (later, "0 tuned")]):
        own = {"TUNER_DB": f"{machine}.db", "TUNER_CACHE_DIR": str(tmp_path / f"cache{machine}")}
        run = programs.run(PRELUDE, program, TUNER_URL=url, TUNER_PUBLISH_TOKEN="secret", **own, **inputs)
        assert said in run.ok().err


def test_a_database_that_cannot_be_used_costs_only_the_storing(programs):
    Path("broken.db").write_text("not a database" * 100)
    assert "tuned again in the next run" in programs.run(PRELUDE, FOUR, TUNER_DB="broken.db").ok().err


def test_torch_compile_and_threads_keep_working(programs, store):
    program = """
        from concurrent.futures import ThreadPoolExecutor

        kernel = autotuned(16, 32)(increment)

        @torch.compile(backend="eager")
        def step(x):
            y = x * 2
            kernel[blocks](y, 50)
            return y + 1

        for _ in range(3):
            assert step(torch.ones(50)).tolist() == [4] * 50
        with ThreadPoolExecutor(2) as threads:
            threads.submit(check, kernel).result()
    """
    assert "2 tuned" in programs.run(PRELUDE, program).ok().err


def test_real_fla_and_liger_kernels(programs, store):
    require(find_spec("fla") and find_spec("liger_kernel"), "fla-core and liger-kernel")
    program = """
        from fla.ops.utils.cumsum import chunk_local_cumsum_scalar
        from liger_kernel.ops.experimental.mm_int8int2 import matmul, pack_weights

        gates, lengths = torch.randn(1, 24, 1), torch.tensor([0, 5, 24])
        sums = torch.cat([part.cumsum(1) for part in gates.split([5, 16, 3], 1)], 1)
        torch.testing.assert_close(chunk_local_cumsum_scalar(gates, 16, cu_seqlens=lengths), sums)

        a, b = torch.randint(-9, 9, (4, 128), dtype=torch.int8), torch.randint(-1, 2, (128, 8))
        assert torch.equal(matmul(a, pack_weights(b.clone())).long(), a.long() @ b)
    """
    assert "2 tuned" in programs.run(PRELUDE, program).ok().err
    assert all(winner.live["verified"] for winner in store.winners()) and len(store.winners()) == 2


def test_the_command_reaches_grandchildren_and_passes_everything_through(tmp_path, monkeypatch):
    def run(*command, **options):
        return subprocess.Popen([sys.executable, "-m", "tuner", "run", *command], text=True, **options)

    require(find_spec("triton"), "triton")
    (tmp_path / "sitecustomize.py").write_text("print('its own')")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])]))
    code = "import sys, triton; print('tuner.live.pool' in sys.modules, sys.argv[1:], input())"
    shell = run("--", "sh", "-c", '"$0" -c "$1" --help; exit 7', sys.executable, code, stdin=-1, stdout=-1)
    assert shell.communicate("in\n")[0].splitlines()[1:] == ["its own", "True ['--help'] in"]
    assert shell.returncode == 7
    assert "Usage: tuner run" in run("--help", stdout=-1).communicate()[0]
    assert run("sh", "-c", "kill -PIPE $$").wait() == -signal.SIGPIPE
    missing = run("train.py", stderr=-1)
    assert "put `python` before" in missing.communicate()[1] and missing.returncode == 127

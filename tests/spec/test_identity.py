"""Which edits change an implementation's identity, and which do not."""

import importlib
import os
import py_compile
import shutil
import sys
import textwrap
import time
from copy import copy
from functools import partial

import pytest

import tuner
from tests.support.servers import python
from tuner.spec import provenance as provenance_module
from tuner.spec import registry
from tuner.spec.code import code_of_class
from tuner.spec.outline import digest, outline
from tuner.spec.provenance import is_same_code, provenance, source_hash
from tuner.spec.records import Provenance

OP = '''"""An operator."""
import tuner
from lib import costs, space
from lib.kinds import Order
from lib import scaled
from lib.starred import *
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from lib import unused
BLOCKS = [1, 2]
for extra in (4,):
    BLOCKS.append(extra)
LIMIT = 64
HOME = "lib"

def zero(args):
    args.zero_()

@autotune([Config(16, pre_hook=zero)], key=["n"])
def jitted(x):
    return x + 1

class Op(tuner.Operator):
    name, fields = "identity_test", ()
    WARPS = (4, 8)
    case = reference = None

    def _stages(self):
        return [2, 3]

    def configs(self, bucket, device):
        return space.listed(BLOCKS, LIMIT, self.WARPS, self._stages(), list(Order))

    def cost(self, config, problem, device):
        return costs.estimate(config)

    def kernel(self, config, problem, device):
        builder = f"{HOME}.variants.{config['way']}:build" if config else "lib.builder:build"
        return tuner.CuteKernel.of(builder, **space.params(config))

    def bind(self, config, problem, device, compiled):
        """Scales."""
        from lib.lazy import late
        return lambda x: late(scaled(x)) + LIMIT + starred()  # The result.

if __name__ == "__main__":
    print("small")
'''
FILES = {
    "op.py": "autotune = Config = lambda *args, **kwargs: id\n" + OP,
    "lib/__init__.py": "from .helpers import scaled\n",
    "lib/helpers.py": "from . import deep\ndef scaled(x):\n    return deep.FACTOR * x\n",
    "lib/deep.py": "FACTOR = 2.0\n",
    "lib/lazy.py": "def late(x):\n    return -x\n",
    "lib/starred.py": "def starred():\n    return 7\n",
    "lib/builder.py": "def build():\n    return 'built'\n",
    "lib/variants/fast.py": "def build():\n    return 'fast'\n",
    "lib/kinds.py": "import enum\nclass Order(enum.Enum):\n    ROWS = 0\n",
    "lib/costs.py": "def estimate(config):\n    return 1.5\n",
    "lib/unused.py": "VALUE = 1\n",
    "lib/space.py": (
        "def shared():\n    return 'both'\n"
        "def listed(*knobs):\n    return ['legal', shared()]\n"
        "def params(config):\n    return {'ahead': 16, 'other': shared()}\n"
    ),
}


class Project:
    def __init__(self, folder):
        self.folder = folder
        for name, text in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def forget(self):
        for name in [name for name in sys.modules if name.partition(".")[0] in ("op", "lib")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def load(self):
        self.forget()
        return importlib.import_module("op").Op()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path / "project")
    monkeypatch.setattr(registry, "_loaded", dict(registry._loaded))
    yield (made := Project(tmp_path / "project"))
    made.forget()


CHANGES = {
    "its own code": ("op.py", "+ LIMIT", "- LIMIT"),
    "a constant that the list shares": ("op.py", "LIMIT = 64", "LIMIT = 32"),
    "a re-exported helper": ("lib/helpers.py", "* x", "+ x"),
    "the helper's own import": ("lib/deep.py", "2.0", "2"),
    "an import inside a method": ("lib/lazy.py", "-x", "+x"),
    "a starred import": ("lib/starred.py", "7", "8"),
    "a builder that is named in a string": ("lib/builder.py", "built", "other"),
    "a builder that a knob names": ("lib/variants/fast.py", "'fast'", "'slow'"),
    "a binary's parameters": ("lib/space.py", "16", "32"),
    "what they share with the list": ("lib/space.py", "both", "other"),
    "the value of a knob's enum": ("lib/kinds.py", "0", "1"),
    "a config's hook": ("op.py", "args.zero_()", "args.fill_(1)"),
    "an autotuned function": ("op.py", "x + 1", "x + 2"),
}
HARMLESS = {
    "a comment": ("op.py", "# The result.", "# Another remark.\n\n"),
    "a docstring": ("op.py", '"""Scales."""', ""),
    "layout": ("lib/space.py", "{'ahead': 16,", '{\r\n    "ahead" : 0x10 ,'),
    "the configs": ("op.py", "list(Order))", "list(Order), 5)"),
    "their constant": ("op.py", "[1, 2]", "[1, 2, 3]"),
    "their loop": ("op.py", "(4,)", "(4, 8)"),
    "their class attribute": ("op.py", "(4, 8)", "(4, 8, 16)"),
    "their method": ("op.py", "[2, 3]", "[2, 3, 4]"),
    "their function in a shared module": ("lib/space.py", "legal", "more"),
    "an autotune decorator's configs": (
        "op.py",
        "pre_hook=zero)]",
        "pre_hook=zero), Config(32, pre_hook=zero)]",
    ),
    "the cost model": ("lib/costs.py", "1.5", "2.5"),
    "a module for type checking": ("lib/unused.py", "1", "2"),
    "the main block": ("op.py", "small", "large"),
}


@pytest.mark.parametrize("edit", [*CHANGES, *HARMLESS])
def test_only_an_edit_to_what_runs_changes_the_identity(project, edit):
    before = source_hash(project.load())
    project.edit(*(CHANGES | HARMLESS)[edit])
    assert (source_hash(project.load()) != before) == (edit in CHANGES)


# Each is a module and the members of its operator, in which 2.0 reaches the launch and 64 only lists configs.
WRITTEN_OTHERWISE = {
    "a method that a knob names": (
        "",
        "def _twice(self): return 2.0",
        "configs = lambda self, *_: [{'way': '_twice', 'block': 64}]",
        "def bind(self, config, *_): return getattr(self, config['way'])",
    ),
    "a function that a knob names": (
        "import sys\ndef twice(): return 2.0",
        "def configs(self, *_): return [{'way': twice.__name__, 'block': 64}]",
        "def bind(self, config, *_): return getattr(sys.modules[__name__], config['way'])",
    ),
    "a builder that is a knob's value": (
        "",
        "def configs(self, *_): return [{'builder': 'lib.tiles:Tile', 'block': 64}]",
    ),
    "a builder's name in two parts": (
        "",
        "def configs(self, *_): return [{'block': 64}]",
        "def kernel(self, config, *_): return tuner.CuteKernel.of('lib.tiles' + ':' + config['way'])",
    ),
    "a class attribute in a default": (
        "",
        "FACTOR = 2.0",
        "def configs(self, *_): return [{'block': 64 / self.FACTOR}]",
        "def bind(self, *_, factor=FACTOR): return factor",
    ),
    "a method of a knob's value": (
        "from lib.tiles import Tile",
        "def configs(self, *_): return [{'tile': Tile(64)}]",
        "def bind(self, config, *_): return config['tile'].factor",
    ),
    "a block that type checkers skip": (
        "import typing\nif not typing.TYPE_CHECKING:\n    FACTOR = 2.0",
        "def configs(self, *_): return [{'block': 64}]",
    ),
    "a function in the main block": (
        "if __name__ == '__main__':\n    def twice(): return 2.0",
        "def configs(self, *_): return [{'block': 64}]",
    ),
    "autotune as a call": (
        "autotune = lambda **_: id\nCONFIGS = [64]\ntuned = autotune(configs=CONFIGS)(lambda: 2.0)",
        "def configs(self, *_): return []",
    ),
}


@pytest.mark.parametrize("way", WRITTEN_OTHERWISE)
def test_what_a_launch_reaches_counts_however_it_is_written(project, way):
    module, *members = WRITTEN_OTHERWISE[way]
    members = ["case = reference = bind = None", *members]
    files = {
        "op.py": "\n    ".join([f"import tuner\n{module}\nclass Op(tuner.Operator):", *members]),
        "lib/tiles.py": "import typing\nclass Tile(typing.NamedTuple):\n    m: int\n    factor = 2.0\n",
    }

    def after(old, new):
        for name, text in files.items():
            (project.folder / name).write_text(text.replace(old, new))
        return source_hash(project.load())

    assert after("64", "128") == after("", "") != after("2.0", "3.0")


def test_code_that_the_constructor_is_given_counts_but_plain_data_does_not(project):
    project.edit("op.py", "    WARPS =", "    def __init__(self, *args, **kwargs): ...\n    WARPS =")
    project.edit("lib/unused.py", "\n", "\ndef first(): ...\ndef second(): ...\n")

    def hashes():
        kind, module = type(project.load()), importlib.import_module("lib.unused")
        ways = [module.first, [{"kernel": partial(module.second, 1)}], module, "lib.unused:build"]
        assert source_hash(kind([1, 2], device="cuda:0", mark=pytest.mark.skip.mark)) == source_hash(kind())
        assert source_hash(copy(op := kind(module.first))) == source_hash(op)
        return {source_hash(kind()), *(source_hash(kind(given=way)) for way in ways)}

    before = hashes()
    project.edit(*HARMLESS["a module for type checking"])
    assert (len(before), len(before | hashes())) == (5, 9)


@pytest.mark.parametrize("edit", ["a re-exported helper", "the helper's own import"])
def test_a_helper_that_was_edited_before_the_tuner_was_imported_is_not_taken_for_its_new_text(project, edit):
    run = (
        "import sys, pathlib; sys.dont_write_bytecode = True; sys.path.insert(0, sys.argv[1]); import lib\n"
        "path = pathlib.Path(*sys.argv[1:3]); path.write_text(path.read_text().replace(*sys.argv[3:]))\n"
        "import op; print(op.Op().source_hash())"
    )
    name, old, new = CHANGES[edit]
    running, rewritten = (python(run, project.folder, name, old, new).stdout.strip() for _ in range(2))
    assert running and running != rewritten == source_hash(project.load())


def test_a_stale_pyc_file_is_not_taken_for_its_source(project):
    path = project.folder / "lib" / "deep.py"
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before, times = source_hash(project.load()), path.stat()
    project.edit("lib/deep.py", "2.0", "3.0")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    stale = source_hash(op := project.load())
    assert sys.modules["lib.deep"].FACTOR == 2
    with pytest.raises(tuner.TunerError, match="__pycache__"):
        provenance_module.check_unedited(op)
    shutil.rmtree(path.parent / "__pycache__")
    path.write_text(f"{path.read_text()}\n")
    assert len({before, stale, source_hash(project.load())}) == 3


@pytest.mark.parametrize("install", ["zip", "link", "namespace"])
def test_a_helper_counts_wherever_it_is_imported_from(project, tmp_path, monkeypatch, install):
    project.edit("op.py", "    WARPS =", "    sources = ('lib.variants',)\n    WARPS =")
    project.edit("op.py", "{HOME}.variants.{config['way']}:build", "")
    (project.folder / "lib/variants/__init__.py").touch()
    if install == "namespace":
        (project.folder / "lib/__init__.py").unlink()
        project.edit("op.py", "from lib import scaled", "from lib.helpers import scaled")
    plain, hashes = source_hash(project.load()), []
    for at, edit in enumerate(["a comment", "the helper's own import", "a builder that a knob names"]):
        project.edit(*(CHANGES | HARMLESS)[edit])
        place = tmp_path / f"release{at}"
        if install == "zip":
            place = shutil.make_archive(place, "zip", project.folder)
        else:
            place.symlink_to(project.folder)
        monkeypatch.syspath_prepend(place)
        hashes.append(source_hash(project.load()))
    assert hashes[0] == plain and len(set(hashes)) == 3


def test_sources_add_to_the_declaring_module(project):
    project.edit("op.py", "    WARPS", "    sources = ('lib.unused',)\n    WARPS")
    hashes = [source_hash(project.load())]
    for edit in (HARMLESS["a module for type checking"], CHANGES["its own code"]):
        project.edit(*edit)
        hashes.append(source_hash(project.load()))
    assert len(set(hashes)) == 3
    project.edit("op.py", "lib.unused", "lib.absent")
    with pytest.raises(tuner.InputError, match=r"lib\.absent"):
        source_hash(project.load())


def test_the_identity_is_of_what_was_loaded_until_it_is_reloaded(project):
    before, op = source_hash(project.load()), project.load()
    builder = importlib.import_module("lib.builder")
    for edit in ("its own code", "the helper's own import", "a builder that is named in a string"):
        project.edit(*CHANGES[edit])
    assert source_hash(op) == before
    importlib.reload(builder)
    assert len({before, source_hash(op), source_hash(project.load())}) == 3


def test_a_sweep_stores_nothing_for_code_that_its_workers_no_longer_run(project, store):
    (project.folder / "lib" / "toy.py").write_text(
        "from tests.toys import Toy\nclass Edited(Toy):\n    version = 1\n"
    )
    op = importlib.import_module("lib.toy").Edited()
    project.edit("lib/toy.py", "version = 1", "version = 1; other = 2")
    with pytest.raises(tuner.TunerError, match=r"toy\.py has changed"):
        tuner.sweep(op, "rows=8", device="cpu")
    assert store.searched() == []


def test_a_script_a_module_and_an_installed_copy_are_the_same_code(project, tmp_path):
    project.edit("op.py", 'print("small")', "print(Op().source_hash())")
    expected = source_hash(project.load())
    moved = shutil.copytree(project.folder, tmp_path / "elsewhere")
    run = (
        "import runpy, sys; sys.path.insert(0, sys.argv[1]); runpy.run_path(sys.argv[2], run_name='__main__')"
    )
    assert python(run, moved, moved / "op.py").stdout.strip() == expected


def test_an_installed_library_is_not_followed_but_a_packages_own_modules_are(project, tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    shutil.move(project.folder / "lib", installed)
    monkeypatch.syspath_prepend(installed)
    assert [module.name for module in code_of_class(type(project.load())).modules] == ["op"]
    shutil.move(project.folder / "op.py", installed / "lib")
    project.forget()
    kind = importlib.import_module("lib.op").Op
    assert "lib.deep" in [module.name for module in code_of_class(kind).modules]


def test_a_helper_counts_beside_installed_packages_and_under_a_standard_name(project):
    (project.folder / "lib-1.0.dist-info").mkdir()
    (project.folder / "lib-1.0.dist-info" / "RECORD").write_text("lib/__init__.py,,\n")
    (project.folder / "tabnanny.py").write_text("SIZE = 1\n")
    project.edit("op.py", "from lib.lazy", "import tabnanny; from lib.lazy")
    assert [module.name for module in code_of_class(type(project.load())).modules] == ["op", "tabnanny"]


def test_a_second_process_parses_nothing_and_a_damaged_note_is_ignored(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE_DIR", str(tmp_path / "cache"))
    before = source_hash(project.load())
    outline.cache_clear()
    assert (source_hash(project.load()), outline.cache_info().misses) == (before, 0)
    for note in (tmp_path / "cache" / "identities").iterdir():
        note.write_text('{"found": [1]')
    assert source_hash(project.load()) == before


def test_every_python_gives_the_same_digest():
    """The forms whose syntax trees differ between Python 3.11, 3.12 and 3.13."""
    source = """
    class A(B, metaclass=C):
        async def f(self, a=None, /, *b: int, c=(), **d) -> None:
            return f"x{a!r:>{c}.{d}f}{b=}" "y" f"{{}}{c:{d}}", u"é\\U0001FAE9", b"", 1e3, 2j, ..., lambda: []
    """
    (statement,) = outline(textwrap.dedent(source).encode()).statements
    assert digest(statement.digest.encode()) == "810bea7878eb7518"


@pytest.mark.parametrize("name", ["grouped_gemm_glu", "rmsnorm", "quantize_fp8", "moe_sort"])
def test_a_built_in_kernel_owes_nothing_to_torch_the_fallback_or_the_cost_model(name, monkeypatch):
    implementations = {one.name: one for one in registry.get(name).implementations}
    cute, portable = implementations["cute"], implementations["torch"]
    modules = {module.name for module in code_of_class(type(cute), cute.sources).modules}
    assert type(portable).__module__ not in modules and not any(one.endswith(".cost") for one in modules)
    before = provenance(cute), provenance(portable)
    real = provenance_module.version
    monkeypatch.setattr(provenance_module, "version", lambda name: "99" if name == "torch" else real(name))
    assert provenance(cute) == before[0] and before[0].toolchain.startswith("cutlass-dsl ")
    assert provenance(portable) == Provenance(before[1].source_hash, "torch 99")


def test_a_hash_of_the_first_release_holds_while_the_files_that_it_missed_are_unchanged(project):
    text = "import tuner\nclass Op(tuner.Operator):\n    def configs(self, bucket, device):\n"
    text += "        return [{}]\n    case = reference = bind = None\n"
    (project.folder / "op.py").write_text(text)
    stored = Provenance("1e43f0380c477114", "torch 2.11.0, cutlass-dsl 4.8.1")
    assert is_same_code(project.load(), stored, 0)
    project.edit("op.py", "bind = None", "bind = 0")
    assert not is_same_code(project.load(), stored, 0)
    (project.folder / "op.py").write_text(f"{text}import lib.deep\n")
    stored = Provenance("03d38f72c828d9de", stored.toolchain)
    assert is_same_code(project.load(), stored, time.time())
    assert not is_same_code(project.load(), stored, time.time() - 600), "its helper was written since"


def test_a_name_belongs_to_one_operator(project):
    tuner.Dispatcher(project.load())
    tuner.Dispatcher(op := project.load())  # The same declaration, loaded again.
    with pytest.raises(tuner.InputError, match=r"op\.Op already is"):
        tuner.Dispatcher(type("Other", (type(op),), {})())
    shutil.copy(project.folder / "op.py", project.folder / "lib")
    with pytest.raises(tuner.InputError, match=r"lib\.op\.Op is named"):
        tuner.Dispatcher(importlib.import_module("lib.op").Op())
    op.name = "gemm"
    for use in (tuner.Dispatcher, tuner.lookup, tuner.sweep):
        with pytest.raises(tuner.InputError, match="built-in"):
            use(op)
    assert registry.get("gemm") is not op

"""Compiled kernels: object files on disk, and a bounded cache of loaded ones in memory."""

import fcntl
import hashlib
import linecache
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import decode_source
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tuner.runtime import target
from tuner.runtime.files import replacing
from tuner.runtime.notices import warn_once
from tuner.spec import loaded
from tuner.spec.code import Code, code_of_module
from tuner.spec.config import Config, config_key
from tuner.spec.device import Device
from tuner.spec.errors import TunerError, UnsupportedError
from tuner.spec.implementation import code_of
from tuner.spec.operator import CuteKernel, Launch, Operator
from tuner.spec.problem import Problem
from tuner.spec.provenance import CUTE_DSL, version
from tuner.spec.settings import cache_dir
from tuner.spec.support import CUTE_CAPABILITIES, capability

_DIGEST_BYTES = 32
# The compiler keeps global state: one thread uses it at a time, and a fork waits until it is at rest.
_compiler = threading.RLock()
_thread = threading.local()


class _NotCacheable(TunerError):
    """A kernel whose code in this process is not what a new process would load from its files."""


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    size: int
    capacity: int
    kept: int
    """Kernels that dispatch has handed out, which stay loaded."""


class LoadedKernels:
    """The kernels that were used last, up to `capacity` of them.

    Dropping one unloads its code from the GPU, which would break a CUDA graph that has captured it. So those
    that dispatch hands out are asked for with `keep_loaded`, and then stay, outside the bound.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._hits, self._misses = capacity, 0, 0
        self._recent: OrderedDict[str, Any] = OrderedDict()
        self._kept: dict[str, Any] = {}
        self.lock = threading.Lock()

    def get(self, name: str, keep_loaded: bool) -> Any:
        with self.lock:
            function = self._kept.get(name, self._recent.get(name))
            if function is None:
                self._misses += 1
                return None
            self._hits += 1
        return self.put(name, function, keep_loaded)

    def put(self, name: str, function: Any, keep_loaded: bool) -> Any:
        """Returns the function to use, which is another thread's if that came first."""
        with self.lock:
            function = self._recent.pop(name, function)
            if keep_loaded or name in self._kept:
                return self._kept.setdefault(name, function)
            self._recent[name] = function
            if len(self._recent) > self._capacity:
                self._recent.popitem(last=False)
            return function

    def info(self) -> CacheInfo:
        with self.lock:
            return CacheInfo(self._hits, self._misses, len(self._recent), self._capacity, len(self._kept))


_loaded = LoadedKernels(256)


def cache_info() -> CacheInfo:
    """Hits and misses of the memory cache of compiled kernels. A signature asks it only on its first call."""
    return _loaded.info()


def build(
    op: Operator, config: Config, problem: Problem, device: Device, keep_loaded: bool = False
) -> Launch:
    """The config as a callable, compiling its kernel if the cache lacks it."""
    kernel = op.kernel(config, problem, device)
    return op.bind(config, problem, device, kernel and load_kernel(op, kernel, device.arch, keep_loaded))


def object_path(op: Operator, kernel: CuteKernel, arch: str) -> Path:
    """Its name is a digest of the kernel's code and parameters, and of all that decides where it can run."""
    codes, (module, _, function) = _codes(op, kernel), kernel.builder.partition(":")
    # A file's name stands for its module's, which differs when it runs as a script.
    origin = os.path.basename(_file_of(module, codes))
    if not origin and module in sys.modules:  # A notebook may define the function again.
        origin = str(hash(getattr(resolve_name(kernel.builder), "__code__", None)))
    code = (*(one.digest for one in codes), origin or module, function, config_key(dict(kernel.params)))
    machine = (arch, target.instruction_set(), f"cu{target.cuda_flavour()}", version(CUTE_DSL))
    name = hashlib.sha256("|".join(code + machine).encode()).hexdigest()[:32]
    return cache_dir() / "kernels" / arch / f"k{name}.o"


def compile_kernel(op: Operator, kernel: CuteKernel, arch: str) -> Path:
    """Make sure that the kernel's object file exists and is whole. This needs no GPU."""
    path = object_path(op, kernel, arch)
    if is_whole(path):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with _compiler, path.with_suffix(".lock").open("a") as lock:
        # The filelock package releases no lock while a fork is pending, and a fork waits for the compiler.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_whole(path):
            if path.exists():
                warn_once("damaged", f"the cached kernel {path} is damaged: compiling it again")
            codes = _codes(op, kernel)
            _check_unedited(codes)
            with replacing(path) as partial:
                _compile(kernel, arch, partial, path.stem)
                _check_unedited(codes)
    return path


def load_kernel(op: Operator, kernel: CuteKernel, arch: str, keep_loaded: bool = False) -> Any:
    """From memory, from disk, or newly compiled: in a temporary folder, if the cache cannot take it."""
    path = object_path(op, kernel, arch)
    if (function := _loaded.get(path.stem, keep_loaded)) is not None:
        return function
    try:
        content = _whole_content(path) or (path := compile_kernel(op, kernel, arch)).read_bytes()
        function = _load(path, content)
    except (OSError, _NotCacheable) as error:
        with _compiler, _as_loaded(_codes(op, kernel)), TemporaryDirectory() as folder:
            _compile(kernel, arch, private := Path(folder, path.name), path.stem)
            function = _load(private, private.read_bytes())
        warn_once("cache", f"cannot keep kernels in the cache folder {cache_dir()}: {error}")
    return _loaded.put(path.stem, function, keep_loaded)


def is_whole(path: Path) -> bool:
    return _whole_content(path) is not None


def _whole_content(path: Path) -> bytes | None:
    """The file, if it ends with the digest of what comes before. The loader can crash on a damaged one."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:] else None


def _codes(op: Operator, kernel: CuteKernel) -> list[Code]:
    """That of the implementations which have kernels, and the builder's own if none of them names it."""
    codes = [code_of(one) for one in op.implementations if one.has_cute_kernels]
    module = kernel.builder.partition(":")[0]
    path = _file_of(module, codes)
    if path and not any(path == one.path for code in codes for one in code.modules):
        codes.append(code_of_module(module))
    return codes


def _file_of(name: str, codes: list[Code]) -> str:
    known = (module for code in codes for module in code.modules if module.name == name)
    module = next(known, None) or loaded.find(name)
    return module.path if module else ""


def _check_unedited(codes: list[Code]) -> None:
    """The compiler reads functions from their files, and would mix their new text with the loaded rest."""
    for code in codes:
        for module in code.edited():
            raise _NotCacheable(f"{module.path} has changed since this process loaded it")


@contextmanager
def _as_loaded(codes: list[Code]) -> Iterator[None]:
    """Meanwhile `inspect`, and so the compiler, sees edited files as they were loaded."""
    edited = [module for code in codes for module in code.edited() if module.name in sys.modules]
    for module in edited:
        lines = decode_source(module.text).splitlines(keepends=True)
        # With None for its time, `linecache` never checks this entry against the file.
        linecache.cache[module.path] = len(module.text), None, lines, module.path
    try:
        yield
    finally:
        for module in edited:
            linecache.cache.pop(module.path, None)


def _compile(kernel: CuteKernel, arch: str, path: Path, name: str) -> None:
    from cutlass import cute

    with _targeting(arch):
        function, args = resolve_name(kernel.builder)(**dict(kernel.params))
        if capability(arch) not in CUTE_CAPABILITIES:
            raise UnsupportedError(
                f"CuTe DSL does not compile for {arch}: give the operator a config without a kernel"
            )
        options = f"--enable-tvm-ffi --gpu-arch {arch}"
        compiled = cute.compile(function, *args, options=options, no_jit_engine=True)
        target.keep_to_baseline(compiled.ir_module)
        compiled.export_to_c(str(path), function_name=name)
    content = path.read_bytes()
    path.write_bytes(content + hashlib.sha256(content).digest())


@contextmanager
def _targeting(arch: str) -> Iterator[None]:
    """Without a target the compiler asks the CUDA driver, which is not safe on either side of a fork."""
    from cutlass.cutlass_dsl import CuTeDSL

    environment = CuTeDSL._get_dsl().envar
    environment.arch = arch
    try:
        yield
    finally:
        del environment.arch


def _load(path: Path, content: bytes) -> Any:
    from cutlass import cute

    function = cute.runtime.load_module(str(path), enable_tvm_ffi=True)[path.stem]
    return _with_context(function) if b"cuTensorMapEncode" in content else function


def _with_context(function: Any) -> Any:
    """The function, which first gives the calling thread a CUDA context.

    Encoding a TMA descriptor aborts the process without one, and a new thread, such as autograd's, has none
    until its first launch.
    """
    from cuda.bindings import driver, runtime

    def call(*args: Any, **kwargs: Any) -> Any:
        if not hasattr(_thread, "has_context"):
            # Setting the device makes its primary context current, even in place of a green one.
            if not int(driver.cuCtxGetCurrent()[1] or 0):
                runtime.cudaSetDevice(runtime.cudaGetDevice()[1] or 0)
            _thread.has_context = True
        return function(*args, **kwargs)

    return call


def _in_child() -> None:
    _compiler.release()
    _loaded.lock = threading.Lock()


os.register_at_fork(before=_compiler.acquire, after_in_parent=_compiler.release, after_in_child=_in_child)

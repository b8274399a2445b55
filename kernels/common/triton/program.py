"""Compiles a Triton kernel with no GPU at hand, and launches it for a few microseconds of the host's time.

Triton's own launch inspects every argument at every call, and specialises on whatever it finds. Here the
caller says which arguments may shape the code, so that one binary serves a whole bucket.
"""

import threading
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from math import gcd
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.kernels.common import pdl
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.settings import cache_dir
from tuner.spec.support import capability

_VECTOR_BYTES = 16
_redirecting = threading.Lock()
_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.uint16: "u16",
    torch.int32: "i32",
    torch.int64: "i64",
}

Path = tuple[int, ...]
"""Where a value lies among a kernel's arguments, which may be nested tuples."""


def has_fp8(device: Device) -> bool:
    """Whether the tensor cores multiply e4m3. Those of the MI300 take another format of that name."""
    return capability(device.arch) >= 89 or device.arch == "gfx950"


def has_pdl(device: Device) -> bool:
    """Whether a kernel may start while the one before it drains, if it calls `gdc_wait` before it reads."""
    return pdl.has_pdl(device) and not triton.knobs.runtime.interpret


def target_of(device: Device) -> GPUTarget:
    if device.is_amd:
        return GPUTarget("hip", device.arch, 64 if device.arch.startswith("gfx9") else 32)
    return GPUTarget("cuda", capability(device.arch), 32)


class Program:
    """A `triton.jit` function with a value for its last argument, the only one that is a `tl.constexpr`.

    The code is specialised on the arguments, and the fields of named tuples, that `hinted` names: on their
    alignment, and on strides of 1. Unless they `vary`, that is only looked at in the first call. `pdl` turns
    on dependent launch, and `options` go to Triton's compiler.
    """

    def __init__(
        self,
        function: Any,
        constant: Any,
        device: Device,
        *,
        hinted: Collection[str] = (),
        vary: bool = False,
        pdl: bool = False,
        **options: Any,
    ) -> None:
        self._function, self._constant, self._device = function, constant, device
        options = {"enable_fp_fusion": True, **options, **({"launch_pdl": True} if pdl else {})}
        self._hinted, self._vary, self._options = hinted, vary, tuple(options.items())
        self._loaded: dict[int, Any] = {}

    def __call__(self, where: torch.device, blocks: int, *args: Any) -> None:
        """Launch on the current stream of `where`. On the meta device, only compile."""
        index = where.index
        if (binary := self._loaded.get(index)) is None:
            if triton.knobs.runtime.interpret:
                if where.type != "cpu":
                    raise InputError(
                        "Triton's interpreter gets this kernel's types wrong: unset TRITON_INTERPRET"
                    )
                self._function[(blocks,)](*args, self._constant)
                return
            binary = self.compile(args, index)
            if where.type == "meta":
                return
            if not self._vary:
                self._loaded[index] = binary
        previous = torch.cuda._exchange_device(index)
        try:
            run, stream = binary.run, torch._C._cuda_getCurrentRawStream(index)
            hooks = (None, None, None)  # The launch's metadata, and the hooks before and after it.
            run(blocks, 1, 1, stream, binary.function, binary.packed_metadata, *hooks, *args, self._constant)
        finally:
            torch.cuda._maybe_exchange_device(previous)

    def compile(self, args: tuple[Any, ...], index: int | None = None) -> Any:
        form = _Form(self._hinted)
        named = enumerate(zip(self._function.arg_names[:-1], args, strict=True))
        types = (*[form.describe(value, name, (at,)) for at, (name, value) in named], "constexpr")
        form.constants[len(args),] = self._constant
        hints = (tuple(form.constants.items()), tuple(form.divisors.items()))
        binary = _compile(self._function, types, *hints, self._options, self._device, index)
        if binary.metadata.shared > self._device.smem_bytes:
            raise OutOfResources(binary.metadata.shared, self._device.smem_bytes, "shared memory")
        return binary


class _Form:
    """Gathers what the compiler may know of some arguments."""

    def __init__(self, hinted: Collection[str]) -> None:
        self._hinted = hinted
        self.constants: dict[Path, Any] = {}
        self.divisors: dict[Path, int] = {}

    def describe(self, value: Any, name: str, path: Path) -> Any:
        """The value's type. Sizes are 32-bit, and the integers of a plain tuple, such as strides, 64-bit."""
        if isinstance(value, tuple):
            if hasattr(value, "_fields"):
                fields = enumerate(zip(value._fields, value, strict=True))
                return type(value)(*[self.describe(item, field, (*path, at)) for at, (field, item) in fields])
            return tuple([self._member(value, at, name, (*path, at)) for at in range(len(value))])
        if isinstance(value, TensorDescriptor):
            return f"tensordesc<{_TYPES[value.base.dtype]}{list(value.block_shape)}>"
        if isinstance(value, Tensor):
            self._hint(name, path, gcd(value.data_ptr(), _VECTOR_BYTES))
            return f"*{_TYPES[value.dtype]}"
        if isinstance(value, int):
            self._hint(name, path, gcd(value, _VECTOR_BYTES))
            return "i32"
        if isinstance(value, float):
            return "fp32"
        self.constants[path] = value
        return "constexpr"

    def _member(self, members: tuple[Any, ...], at: int, name: str, path: Path) -> str:
        if not isinstance(members[at], int):
            return str(self.describe(members[at], name, path))
        if name in self._hinted:
            if members[at] == 1:
                self.constants[path] = 1
                return "constexpr"
            self.divisors[path] = gcd(members[at], _VECTOR_BYTES // members[0].element_size())
        return "i64"

    def _hint(self, name: str, path: Path, divisor: int) -> None:
        if name in self._hinted:
            self.divisors[path] = divisor


@cache
def _compile(
    function: Any, types: Any, constants: Any, divisors: Any, options: Any, device: Device, index: int | None
) -> Any:
    """One binary for each GPU, as it is loaded on one. It is kept, as a CUDA graph may have captured it."""
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors}
    source = ASTSource(
        function, dict(zip(function.arg_names, types, strict=True)), dict(constants), attributes
    )
    # It is stored with our other kernels, where `tuner build` leaves it, or else in Triton's own cache.
    with suppress(OSError), _redirecting, triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache_dir() / "kernels" / device.arch / "triton")
        return triton.compile(source, target_of(device), dict(options))
    return triton.compile(source, target_of(device), dict(options))

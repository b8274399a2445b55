"""Makes the tensors of a case: seeded, on the device under test, and between guard bands."""

import math
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch

from tuner.measure import elements, memory
from tuner.spec.errors import InputError

_GUARD_BYTES = 64 << 10
# All ones is NaN in the usual float types, so a read past an input spoils the result.
_INPUT_GUARD = 0xFF
# Outputs get another pattern, or copying one guard band into the other would go unseen.
_OUTPUT_GUARD = 0xA5
_RECENT_BYTES = 256 << 20


class SeededTensors:
    """The `Tensors` that operators are given.

    Cases share an input, such as their weights, for as long as any of them holds it. Recent inputs of up to
    `limit_bytes` are kept beyond that. `on_request` is told the size of each tensor that a case asks for, and
    whether it needs new memory. Another `seed` gives other values under the same names.
    """

    def __init__(
        self,
        device: torch.device | str,
        limit_bytes: int = _RECENT_BYTES,
        on_request: Callable[[int, bool], None] = lambda size, is_new: None,
        seed: int = 0,
    ) -> None:
        self.device, self._seed = torch.device(device), seed
        self._limit_bytes, self._on_request = limit_bytes, on_request
        self._recent: OrderedDict[object, torch.Tensor] = OrderedDict()
        self._alive: WeakValueDictionary[object, torch.UntypedStorage] = WeakValueDictionary()

    def generator(self, name: str) -> torch.Generator:
        return self._seeded(name, "cpu")

    def normal(self, name: str, shape: Sequence[int], dtype: torch.dtype, std: float = 1.0) -> torch.Tensor:
        key = (name, tuple(shape), dtype, std)
        if (storage := self._alive.get(key)) is None:
            tensor = self._guarded(shape, dtype, _INPUT_GUARD)
            _draw(tensor, std, self._seeded(name, self.device))
            self._alive[key] = tensor.untyped_storage()
        else:
            buffer = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
            tensor = self._recent.pop(key, _inside(buffer, shape, dtype))
            self._on_request(tensor.nbytes, False)
        if tensor.nbytes <= self._limit_bytes:
            self._recent[key] = tensor
        while sum(kept.nbytes for kept in self._recent.values()) > self._limit_bytes:
            self._recent.popitem(last=False)
        return tensor

    def output(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._guarded(shape, dtype, _OUTPUT_GUARD)

    def _seeded(self, name: str, device: torch.device | str) -> torch.Generator:
        return torch.Generator(device).manual_seed(zlib.crc32(name.encode(), self._seed))

    def _guarded(self, shape: Sequence[int], dtype: torch.dtype, pattern: int) -> torch.Tensor:
        if str(dtype).startswith("torch.q"):
            raise InputError(f"a {dtype} tensor needs a scale: make it with torch.quantize_per_tensor")
        size = math.prod(shape) * dtype.itemsize
        self._on_request(size, True)
        total = 2 * _GUARD_BYTES + size + -size % 16
        return _inside(torch.full((total,), pattern, dtype=torch.uint8, device=self.device), shape, dtype)


class MetaTensors(SeededTensors):
    """The same tensors without their memory, for a process that only compiles."""

    def __init__(self) -> None:
        super().__init__("meta", limit_bytes=0)

    def normal(self, name: str, shape: Sequence[int], dtype: torch.dtype, std: float = 1.0) -> torch.Tensor:
        return self.output(shape, dtype)


def _inside(buffer: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The tensor that lies between a buffer's guard bands."""
    size = math.prod(shape) * dtype.itemsize
    return buffer[_GUARD_BYTES : _GUARD_BYTES + size].view(dtype).view(tuple(shape))


def _draw(tensor: torch.Tensor, std: float, generator: torch.Generator) -> None:
    if elements.is_inexact(tensor.dtype) and tensor.itemsize > 1:
        tensor.normal_(0, std, generator=generator)
        return
    # PyTorch draws normal values in no other type, so they are rounded from a wider one, a block at a time.
    wide = torch.bfloat16 if tensor.is_floating_point() else torch.float32
    for part in tensor.view(-1).split(memory.BLOCK_VALUES):
        count = part.numel() * (2 if elements.is_packed(part.dtype) else 1)
        numbers = torch.empty(count, dtype=wide, device=part.device).normal_(0, std, generator=generator)
        elements.store(part, numbers)

"""Makes the tensors of a case: seeded, on the device under test, and between guard bands."""

import math
import zlib
from collections import OrderedDict
from collections.abc import Sequence

import torch

_GUARD_BYTES = 64 << 10
# All ones is NaN in every float type, so a read past an input spoils the result.
_INPUT_GUARD = 0xFF
# Another pattern, or copying one guard band into the other would go unseen.
_OUTPUT_GUARD = 0xA5
_CPU_MEMORY_BYTES = 4 << 30


def memory_bytes(device: torch.device) -> int:
    """The memory that caches take their share of."""
    if device.type == "cpu":
        return _CPU_MEMORY_BYTES
    return torch.cuda.get_device_properties(device).total_memory


class SeededTensors:
    """The `Tensors` that operators are given. It keeps recent inputs, so that cases share their weights."""

    def __init__(self, device: torch.device | str, limit_bytes: int | None = None) -> None:
        self.device = torch.device(device)
        self._limit_bytes = memory_bytes(self.device) // 8 if limit_bytes is None else limit_bytes
        self._inputs: OrderedDict[tuple[object, ...], torch.Tensor] = OrderedDict()

    def generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(name.encode()))

    def normal(self, name: str, shape: Sequence[int], dtype: torch.dtype, std: float = 1.0) -> torch.Tensor:
        key = (name, tuple(shape), dtype, std)
        if key not in self._inputs:
            room = self._limit_bytes - math.prod(shape) * dtype.itemsize
            while self._inputs and sum(kept.nbytes for kept in self._inputs.values()) > room:
                self._inputs.popitem(last=False)
            generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            tensor = self._guarded(shape, dtype, _INPUT_GUARD)
            if dtype.itemsize > 1:
                tensor.normal_(0, std, generator=generator)
            else:  # PyTorch draws no random numbers in 8-bit types.
                wide = torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, std, generator=generator)
                tensor.copy_(wide.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max))
            self._inputs[key] = tensor
        self._inputs.move_to_end(key)
        return self._inputs[key]

    def output(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._guarded(shape, dtype, _OUTPUT_GUARD)

    def _guarded(self, shape: Sequence[int], dtype: torch.dtype, pattern: int) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        total = 2 * _GUARD_BYTES + size + -size % 16
        buffer = torch.full((total,), pattern, dtype=torch.uint8, device=self.device)
        return buffer[_GUARD_BYTES : _GUARD_BYTES + size].view(dtype).view(tuple(shape))


class MetaTensors(SeededTensors):
    """The same tensors without their memory, for a process that only compiles."""

    def __init__(self) -> None:
        super().__init__("meta", limit_bytes=0)

    def normal(self, name: str, shape: Sequence[int], dtype: torch.dtype, std: float = 1.0) -> torch.Tensor:
        return self.output(shape, dtype)

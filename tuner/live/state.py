"""Copies of the memory that a call's trials may write: to undo each run, and to see what it did."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from tuner.live.arguments import behind_addresses, hidden_array, tensors_of
from tuner.measure import memory
from tuner.measure.clock import synchronize
from tuner.measure.failures import Failure
from tuner.runtime.tensors import span
from tuner.spec.records import Outcome

_BLOCK_BYTES = 256 << 20
_NO_MEMORY = "there is no memory for copies of its arguments"


class NoCopiesError(Exception):
    """The arguments cannot be copied, for the reason that is its text."""


@contextmanager
def needing_memory() -> Iterator[None]:
    """Running out of memory in here is the tuner's doing, and no config's."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if Failure.of_exception(error, None).outcome != Outcome.OUT_OF_MEMORY:
            raise
        raise NoCopiesError(_NO_MEMORY) from None


def free_bytes(device: torch.device) -> int:
    """What a tuning may use: all that a GPU has free, or a quarter of the host's memory."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    free, _ = torch.cuda.mem_get_info(device)
    return free + memory.idle_bytes(device)


@dataclass(frozen=True)
class _Window:
    """Some of an allocation's bytes from `start` to `end`: all of them, or those of a strided view."""

    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, start: int, end: int) -> Self:
        return cls(start, end, (end - start,), (1,))

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        size, start = tensor.itemsize, int(tensor.storage_offset()) * tensor.itemsize
        axes = [
            (count, step * size) for count, step in zip(tensor.shape, tensor.stride(), strict=True) if step
        ]
        shape, strides = zip(*axes, (size, 1), strict=True)
        end = start + span(tensor)
        return cls(start, end, shape, strides) if math.prod(shape) < end - start else cls.whole(start, end)

    @property
    def has_gaps(self) -> bool:
        return len(self.shape) > 1

    def view(self, data: Tensor, offset: int = 0) -> Tensor:
        """Its part of `data`, which holds the allocation's bytes from `offset` on."""
        return data[self.start - offset :].as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Written:
    """What a run left in a region, whose window may have grown since."""

    window: _Window
    content: Tensor


class Region:
    """The bytes of an argument's elements. It grows if the kernel writes between them or beyond."""

    def __init__(self, tensor: Tensor, buffer: "_Buffer") -> None:
        self.dtype, self._width, self._buffer = tensor.dtype, tensor.shape[-1] if tensor.dim() else 1, buffer
        self.window = _Window.of(tensor)
        self.ever_written = False

    def written(self) -> Written | None:
        """A copy of its bytes, unless they are as they were."""
        if not self._buffer.differs(self.window):
            return None
        self.ever_written = True
        content = self.window.view(self._buffer.bytes).clone(memory_format=torch.contiguous_format)
        return Written(self.window, content.view(-1))

    def values(self, one: Written | None, other: Written | None) -> tuple[Tensor, Tensor]:
        """Two runs' results as rows, with zero where neither wrote, as that would distort the scale."""
        first, second, saved = (self._bytes(run).view(-1, self.dtype.itemsize) for run in (one, other, None))
        either = ((first != saved) | (second != saved)).any(1, keepdim=True)
        width = self._width if len(saved) % self._width == 0 else 1
        first, second = ((run * either).view(self.dtype).view(-1, width) for run in (first, second))
        return first, second

    def changes(self, run: Written, count: int) -> Iterator[Tensor]:
        """A run's result in pieces of `count` elements, with zero where it did not write."""
        after, before = (self._bytes(one).view(-1, self.dtype.itemsize).split(count) for one in (run, None))
        for new, old in zip(after, before, strict=True):
            yield (new * (new != old).any(1, keepdim=True)).view(self.dtype)

    def _bytes(self, run: Written | None) -> Tensor:
        if run and run.window == self.window:
            return run.content
        data = self._buffer.saved(self.window).reshape(-1)
        if run:  # The region has grown, and so has no gaps.
            data = data.clone()
            run.window.view(data, self.window.start).copy_(run.content.view(run.window.shape))
        return data


class _Buffer:
    """One allocation, with a copy of its arguments' part and, if there is room, of the rest.

    Its margins are the bytes that belong to no region: before, between and after them, and in their gaps.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.bytes = memory.buffer_of(next(iter(tensors.values())))
        self.regions = {name: Region(tensor, self) for name, tensor in tensors.items()}

    @property
    def windows(self) -> list[_Window]:
        return [region.window for region in self.regions.values()]

    @property
    def used(self) -> tuple[int, int]:
        return min(one.start for one in self.windows), max(one.end for one in self.windows)

    @property
    def margins(self) -> list[_Window]:
        """Stretches that hold all of the margins that were copied, and may hold strided regions as well."""
        windows = self.windows
        edges = {
            self._offset,
            self._offset + len(self._copy),
            *(at for one in windows for at in (one.start, one.end)),
        }
        return [
            _Window.whole(start, end)
            for start, end in pairwise(sorted(edges))
            if not any(one.start <= start < one.end and not one.has_gaps for one in windows)
        ]

    def save(self, with_margins: bool) -> None:
        self._offset, end = (0, len(self.bytes)) if with_margins else self.used
        self._copy = self.bytes[self._offset : end].clone()

    def saved(self, window: _Window) -> Tensor:
        return window.view(self._copy, self._offset)

    def restore(self, window: _Window) -> None:
        window.view(self.bytes).copy_(self.saved(window))

    def differs(self, window: _Window) -> bool:
        if window.has_gaps:
            return not torch.equal(window.view(self.bytes), self.saved(window))
        return not all(same_bytes(block.view(self.bytes), self.saved(block)) for block in _blocks(window))

    def changes_in_margins(self) -> Iterator[_Window]:
        """For each block of the margins that has changed, its bytes from the first change to the last."""
        for block in (block for margin in self.margins for block in _blocks(margin) if self.differs(block)):
            changed = (block.view(self.bytes) != self.saved(block)).to(torch.uint8)
            yield _Window.whole(
                block.start + int(changed.argmax()), block.end - int(changed.flip(0).argmax())
            )

    def claim(self, change: _Window) -> None:
        """Give a margin's bytes to the nearest region that begins before them, or else to the first."""
        ordered = sorted(self.regions.values(), key=lambda one: one.window.start)
        region = next((one for one in reversed(ordered) if one.window.start <= change.start), ordered[0])
        size, limit = region.dtype.itemsize, self._offset + len(self._copy)
        start, end = change.start // size * size, min(-(-change.end // size), limit // size) * size
        region.window = _Window.whole(min(region.window.start, start), max(region.window.end, end))


class SavedState:
    """Raises `NoCopiesError` if the arguments do not fit twice into memory, with room left for results."""

    def __init__(self, arguments: Mapping[str, Any], where: torch.device) -> None:
        for name, value in arguments.items():
            if isinstance(value, Iterator):
                raise NoCopiesError(f"its argument {name} can be read only once")
        if path := hidden_array(arguments):
            raise NoCopiesError(f"its argument {path} is an address with no tensor behind it")
        by_buffer: dict[object, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in (tensors_of(arguments) | behind_addresses(arguments)).items():
            by_buffer[tensor.device, memory.address(tensor), tensor.untyped_storage().nbytes()][name] = tensor
        self._buffers = [_Buffer(views) for views in by_buffer.values()]
        self.regions = {name: one for buffer in self._buffers for name, one in buffer.regions.items()}
        room = free_bytes(where) // 2 - sum(end - start for start, end in (one.used for one in self._buffers))
        if room < 0:
            raise NoCopiesError(_NO_MEMORY)
        for buffer in sorted(self._buffers, key=lambda one: len(one.bytes)):
            start, end = buffer.used
            room -= 2 * (len(buffer.bytes) - (end - start))
            buffer.save(with_margins=room >= 0)

    @property
    def written(self) -> set[str]:
        """The paths of the tensors that a run has changed."""
        return {name for name, region in self.regions.items() if region.ever_written}

    def watch_margins(self) -> None:
        """Undo the last run, and take the margins as they are now: another thread may have written there."""
        self.restore_all()
        for buffer in self._buffers:
            for margin in buffer.margins:
                buffer.saved(margin).copy_(margin.view(buffer.bytes))

    def claim_margins(self, rerun: Callable[[], object]) -> bool:
        """Grow the regions over what the last run wrote beside them, and say whether anything changed there.

        A kernel gets only an address, so it may. Another thread's write shows by not coming back in a rerun.
        """
        if any(buffer.margins for buffer in self._buffers):
            self.restore_all()
        changes = [(buffer, change) for buffer in self._buffers for change in buffer.changes_in_margins()]
        if not changes:
            return False
        contents = [change.view(buffer.bytes).clone() for buffer, change in changes]
        for buffer, change in changes:
            buffer.restore(change)
        try:
            rerun()
        finally:
            self.restore_all()
            for (buffer, change), content in zip(changes, contents, strict=True):
                if buffer.differs(change):
                    buffer.claim(change)
                else:
                    change.view(buffer.bytes).copy_(content)
        return True

    def restore_written(self) -> None:
        """Undo a run that wrote only where earlier ones did. This does not wait for the device."""
        for buffer in self._buffers:
            for region in buffer.regions.values():
                if region.ever_written:
                    buffer.restore(region.window)

    def restore_all(self) -> None:
        for buffer in self._buffers:
            for window in filter(buffer.differs, buffer.windows):
                buffer.restore(window)
                synchronize(buffer.bytes.device)


def same_bytes(one: Tensor, other: Tensor) -> bool:
    """For two vectors of bytes. Comparing whole words is several times as fast."""
    if not any(size % 8 for bytes_ in (one, other) for size in (len(bytes_), bytes_.storage_offset())):
        one, other = one.view(torch.int64), other.view(torch.int64)
    return torch.equal(one, other)


def _blocks(window: _Window) -> Iterator[_Window]:
    starts = range(window.start, window.end, _BLOCK_BYTES)
    return (_Window.whole(start, min(start + _BLOCK_BYTES, window.end)) for start in starts)

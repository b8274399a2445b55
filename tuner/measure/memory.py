"""Looks at the memory behind tensors, without ever making a copy of a large one."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tuner.measure import elements

BLOCK_VALUES = 1 << 24
"""Work that needs temporaries goes through a tensor in blocks of this many values."""
# This is a prime, so that no tensor's rows line up with the fingerprint's columns.
_FINGERPRINT_WORDS = 65521
_MOST_IDLE_BYTES = 1 << 30


def blocks(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Indices that cover a tensor in order. A block is whole rows, unless one row alone is too long."""
    values = math.prod(shape)
    if values <= BLOCK_VALUES:
        yield ()
    elif (inner := values // shape[0]) > BLOCK_VALUES:
        yield from ((slice(at, at + 1), *rest) for at in range(shape[0]) for rest in blocks(shape[1:]))
    else:
        count = math.ceil(shape[0] / (BLOCK_VALUES // inner))
        yield from ((slice(at * shape[0] // count, (at + 1) * shape[0] // count),) for at in range(count))


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold a tensor's data, in types that PyTorch can fill and copy."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for one in inner if isinstance(one, Tensor) for part in dense_parts(one)]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.is_nested:
        return [tensor.values()]
    if tensor.is_quantized:
        return [buffer_of(tensor)]
    return [tensor if elements.is_inexact(tensor.dtype) else elements.values(tensor)]


def address(tensor: Tensor) -> int:
    """Where the buffer that `tensor` is a view of begins."""
    return tensor.untyped_storage().data_ptr()


def buffer_of(tensor: Tensor) -> Tensor:
    """The bytes of the whole buffer that `tensor` is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def buffer_sizes(tensors: Iterable[Tensor]) -> dict[int, int]:
    """The size of each buffer that these tensors keep alive, by its address."""
    return {address(part): part.untyped_storage().nbytes() for one in tensors for part in dense_parts(one)}


def fingerprint(tensor: Tensor) -> Tensor:
    """A checksum of the tensor's own bytes, which takes one pass. That of a small tensor is a copy of it."""
    sums = []
    for part in dense_parts(tensor):
        if _is_plain(part):
            sums.append(_column_sums(part))
        else:
            if part.itemsize == 1:  # Not every such type can be copied.
                part = part.view(torch.uint8)
            copies = (part[at].clone(memory_format=torch.contiguous_format) for at in blocks(part.shape))
            sums += map(_column_sums, copies)
    return sums[0] if len(sums) == 1 else torch.cat(sums)


def idle_bytes(device: torch.device) -> int:
    """What PyTorch's allocator holds unused on a GPU."""
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def release_idle(device: torch.device) -> None:
    """Hand back what PyTorch's allocator holds unused, if that is much. Doing so every time would be slow."""
    if device.type == "cuda" and idle_bytes(device) > _MOST_IDLE_BYTES:
        torch.cuda.empty_cache()


def _is_plain(tensor: Tensor) -> bool:
    """Whether its values are one run of bytes that begins on a word."""
    aligned = int(tensor.storage_offset()) * tensor.itemsize % 8 == 0
    return aligned and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _column_sums(tensor: Tensor) -> Tensor:
    """The sums of the words when they are laid out in rows, and then the bytes that fill no row."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    data = buffer_of(tensor)[start : start + tensor.nbytes]
    whole = len(data) - len(data) % (8 * _FINGERPRINT_WORDS)
    if not whole:
        return data.clone()
    sums = data[:whole].view(torch.int64).view(-1, _FINGERPRINT_WORDS).sum(0)
    return torch.cat([sums.view(torch.uint8), data[whole:]])

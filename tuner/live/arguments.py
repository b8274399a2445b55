"""Finds the memory that a call can reach through its arguments."""

import gc
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tuner.live.foreign import as_tensor, is_array
from tuner.measure import memory, nested
from tuner.runtime.tensors import span

_ADDRESSES = range(2**32, 2**57)
_LONGEST_TABLE = 1 << 16
# Other threads change the objects of these packages at any time, so they must never be put back.
_SHARED_WITH_THREADS = {"asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading"}


def walk(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every object in the arguments with its path: once, as `self` may lead to much of the program."""
    queue, seen = deque(arguments.items()), {}
    while queue:
        path, value = queue.popleft()
        package = str(type(value).__module__).partition(".")[0]
        if id(value) not in seen and package not in _SHARED_WITH_THREADS:
            seen[id(value)] = value
            yield path, value
            queue.extend((f"{path}.{key}", item) for key, item in (nested.children(value) or {}).items())


def tensors_of(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The plain tensors that hold the arguments' data, by their paths."""
    found: dict[str, Tensor] = {}
    for path, value in walk(arguments):
        if isinstance(tensor := as_tensor(value), Tensor):
            parts = [part for part in memory.dense_parts(tensor) if part.numel()]
            found |= {f"{path}.{i}" if len(parts) > 1 else path: part for i, part in enumerate(parts)}
    return found


def dtypes_of(value: Any) -> list[Any]:
    """The types of the arrays in it, in order. A tensor descriptor has that of its `base`."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [dtype for item in items for dtype in dtypes_of(item)]
    if hasattr(value, "dtype"):
        return [value.dtype]
    return [value.base.dtype] if hasattr(value, "block_shape") and hasattr(value, "base") else []


def hidden_array(arguments: Mapping[str, Any]) -> str | None:
    """The path of another library's array whose memory cannot be reached, if there is one."""
    insides: tuple[str, ...] = ()
    for path, value in walk(arguments):
        if is_array(value) and not path.startswith(insides):
            if as_tensor(value) is value and not tensors_of({path: value}):
                return path
            insides += (f"{path}.",)
    return None


def gradients_of(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The gradients that a backward pass would add to, by their paths."""
    leaves = ((path, one) for path, one in walk(arguments) if isinstance(one, Tensor) and one.is_leaf)
    return {f"{path}.grad": one.grad for path, one in leaves if one.grad is not None}


def is_real(arguments: Mapping[str, Any]) -> bool:
    """Whether the call is meant to run, rather than to be traced."""
    return not torch.jit.is_tracing() and all(map(_has_memory, tensors_of(arguments).values()))


def behind_addresses(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The program's tensors whose addresses are among the arguments, as in a grouped product's tables."""
    paths: dict[int, str] = {}
    for path, value in arguments.items():
        if type(value) is int and value in _ADDRESSES:
            paths[value] = f"*{path}"
    for path, tensor in tensors_of(arguments).items():
        if tensor.dtype in (torch.int64, torch.uint64) and tensor.numel() <= _LONGEST_TABLE:
            table = tensor.cpu().flatten().tolist()
            paths |= {value: f"*{path}[{at}]" for at, value in enumerate(table) if value in _ADDRESSES}
    addresses, found = sorted(paths), dict[str, Tensor]()
    for tensor in sorted(_live_tensors(), key=span) if addresses else ():  # The largest view is kept.
        at = bisect_left(addresses, tensor.data_ptr())
        if at < len(addresses) and addresses[at] < tensor.data_ptr() + span(tensor):
            found[paths[addresses[at]]] = tensor
    return found


def _live_tensors() -> Iterator[Tensor]:
    """GPU memory that PyTorch did not allocate is left out, as other ranks may be writing to it."""
    for one in gc.get_objects():
        if type(one) in (Tensor, torch.nn.Parameter) and _has_memory(one):
            with suppress(RuntimeError):  # Some kinds of tensor hide their memory.
                if one.data_ptr() and span(one) and (one.is_cpu or one.untyped_storage().resizable()):
                    yield one


def _has_memory(tensor: Tensor) -> bool:
    return tensor.device.type != "meta" and not hasattr(tensor, "fake_mode")

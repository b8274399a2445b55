"""What a run leaves behind, and whether two runs agree on it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuner.live import warm_up
from tuner.live.arguments import tensors_of
from tuner.live.state import SavedState, same_bytes
from tuner.measure import elements, nested
from tuner.measure.compare import Expected, default_tolerance

# Unrelated differences add up to about their length. Those between two ways to split a sum all but cancel.
_CANCELLED = 1e-3
# At most this share of quantised values lies so near to the edge of its step that configs may differ on it.
_ON_EDGE = 0.01
# Where a long float32 sum cancels, each config leaves other noise, of up to this share of a typical row.
_SUM_NOISE = 2**-16
_NUMBERS = {int: torch.int64, float: torch.float32, complex: torch.complex64}


class Outputs:
    """An output is an argument's region, or a part of what the call returns.

    `precisions` are the types that the kernel rounds to inside.
    """

    def __init__(self, state: SavedState, precisions: Iterable[torch.dtype]) -> None:
        self._regions = state.regions
        self._precisions = {*precisions, *(region.dtype for region in state.regions.values())}

    def read(self, returned: Any) -> dict[str, Any]:
        """Copies of the outputs by name, with None for an argument that is as it was."""
        found: dict[str, Any] = {name: region.written() for name, region in self._regions.items()}
        for path, leaf in nested.leaves(returned, "result"):
            if (tensor := _of_plain_value(leaf)) is not None:
                found[f"the {path}"] = tensor
        return found | {f"the {path}": one.clone() for path, one in tensors_of({"result": returned}).items()}

    def difference(self, name: str, wanted: Any, got: Any) -> str | None:
        if wanted is None and got is None:
            return None
        if name in self._regions:
            if wanted and got and wanted.window == got.window and same_bytes(wanted.content, got.content):
                return None
            wanted, got = self._regions[name].values(wanted, got)
        elif wanted is None or got is None or wanted.dtype != got.dtype:
            return "is missing, or has another type"
        if self._is_requantised(wanted, got):
            return None
        return Expected(elements.values(wanted), self._tolerance(wanted), _SUM_NOISE).mismatch(got)

    def is_blank(self, name: str, output: Any) -> bool:
        """Whether it holds only zeros and NaN, which a wrong config also makes of a warm-up's inputs."""
        region = self._regions.get(name)
        return all(map(warm_up.is_blank, region.changes(output, warm_up.PIECE) if region else [output]))

    def are_partial_sums(self, name: str, one: Any, other: Any) -> bool:
        """Whether two runs split one total into different numbers of parts, such as one for each block."""
        region = self._regions.get(name)
        if not (region and one and other and region.dtype in (torch.float32, torch.float64)):
            return False
        first, second = (region.values(run, None)[0].double() for run in (one, other))
        if first.count_nonzero() == second.count_nonzero():
            return False
        apart = first - second
        shared = apart * ((first != 0) & (second != 0))  # Where a config only skips a part, this is nothing.
        return bool(apart.sum().abs() < _CANCELLED * shared.norm())

    def _is_requantised(self, wanted: Tensor, got: Tensor) -> bool:
        """Whether a few 8-bit integers that were made from floats have been rounded the other way."""
        if wanted.dtype != torch.int8 or wanted.shape != got.shape:
            return False
        steps = (wanted.short() - got.short()).abs()
        from_floats = any(dtype.is_floating_point for dtype in self._precisions) and wanted.max() > 1
        return bool(from_floats and steps.max() <= 1 and steps.count_nonzero() <= _ON_EDGE * steps.numel())

    def _tolerance(self, output: Tensor) -> float | None:
        """Configs round at different places, so they agree only as well as the coarsest type on the way."""
        if not default_tolerance(output.dtype):
            return None
        floats = (dtype for dtype in {output.dtype, *self._precisions} if dtype.is_floating_point)
        coarsest = default_tolerance(torch.bfloat16)
        return max((default_tolerance(dtype) or coarsest for dtype in floats), default=None)


def _of_plain_value(leaf: Any) -> Tensor | None:
    """A number, text or bytes as a tensor. Anything else gives None."""
    value = leaf.item() if isinstance(leaf, np.generic) else leaf
    if isinstance(value, int) and abs(value) >= 2**63:
        value = hex(value)
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray):
        return torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    dtype = next((dtype for kind, dtype in _NUMBERS.items() if isinstance(value, kind)), None)
    return torch.tensor(value, dtype=dtype, device="cpu") if dtype else None

"""A warm-up's blank inputs, on which a wrong config agrees with the others, and the wait for real ones."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from tuner.live.arguments import is_real, tensors_of
from tuner.live.gpu import is_capturing
from tuner.measure import elements
from tuner.spec.outline import digest

PIECE = 1 << 22
"""So many elements at a time take little memory."""
# Each look waits for the device, and some kernels never get anything but zeros.
_MOST_CALLS = 1000


class Watch:
    """Follows the calls of a winner that was tuned on blanks. It is false once there is nothing to watch."""

    def __init__(self, blanks: Collection[str]) -> None:
        self._blanks, self._calls_left = set(blanks), _MOST_CALLS

    def __bool__(self) -> bool:
        return bool(self._blanks and self._calls_left)

    def sees_values(self, arguments: Mapping[str, Any], where: torch.device) -> bool:
        """Whether this call can be tuned, and has values where the winner's had none."""
        if is_capturing(where) or not is_real(arguments):
            return False
        self._calls_left -= 1
        return has_values(arguments, self._blanks)

    def keep_only(self, blanks: Collection[str]) -> None:
        self._blanks.intersection_update(blanks)


def is_blank(value: Tensor | float) -> bool:
    """Whether it holds only zeros and NaN."""
    if not isinstance(value, Tensor):
        return not abs(value) > 0
    rows = torch.atleast_1d(value)
    pieces = rows.split(max(1, PIECE * len(rows) // rows.numel())) if rows.numel() else ()
    return not any(((one != 0) & (one == one)).any() for one in map(elements.values, pieces))


def blank_inputs(arguments: Mapping[str, Any], written: Collection[str]) -> list[str]:
    """Digests of the paths of those that are blank."""
    return [
        _digest(path) for path, one in _values(arguments).items() if path not in written and is_blank(one)
    ]


def are_mostly_blank(arguments: Mapping[str, Any], written: Collection[str]) -> bool:
    """Whether most of the floats that the call reads lie in blank tensors. A bias of zeros is no warm-up."""
    read = [one for path, one in tensors_of(arguments).items() if path not in written]
    floats = [one for one in read if elements.is_inexact(one.dtype)]
    return 2 * sum(one.numel() for one in floats if is_blank(one)) > sum(one.numel() for one in floats)


def has_values(arguments: Mapping[str, Any], blanks: Collection[str]) -> bool:
    """Whether any of these `blank_inputs` of an earlier call is not blank in this one."""
    values = _values(arguments).items() if blanks else ()
    return not all(is_blank(one) for path, one in values if _digest(path) in blanks)


def _values(arguments: Mapping[str, Any]) -> dict[str, Tensor | float]:
    empty = {name: 0 for name, one in arguments.items() if isinstance(one, Tensor) and not one.numel()}
    numbers = {name: one for name, one in arguments.items() if type(one) in (int, float)}
    return {**empty, **numbers, **tensors_of(arguments)}


def _digest(path: str) -> str:
    """A path may hold the program's data, as the key of a dict."""
    return digest(path.encode(errors="replace"))[:6]

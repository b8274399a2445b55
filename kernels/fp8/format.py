"""The constants of the format: e4m3 values, and a float32 scale for each block that multiplies them."""

from typing import Any

BLOCK = 128
LARGEST = 448.0
SMALLEST_SCALE = 2.0**-126
"""Any smaller, and its reciprocal would not be a float32."""


def blocks(size: Any) -> Any:
    """How many blocks cover so many values. The last may be short."""
    return (size + BLOCK - 1) // BLOCK

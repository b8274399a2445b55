"""How the threads of the reduction kernel cover rows: plain Python, for the kernel and the cost model."""

from dataclasses import dataclass
from typing import Any

SIGNALLING_BLOCKS = 1024
"""How many of a grid's last blocks tell the next kernel that it may start. For the others, their exit does.

The GPU takes these signals one at a time, more slowly than small blocks finish.
"""


def ceil_div(size: Any, step: int) -> Any:
    return (size + (step - 1)) // step


def peel_of(cols: int, vec: int, alignment: str) -> int:
    """Vectors start where the output's address is a multiple of this many values.

    Wide rows peel to whole 32-byte sectors, so that two warps never write halves of one.
    """
    if alignment == "aligned":
        return 1
    return 4 * vec if cols > 128 * vec else vec


@dataclass(frozen=True)
class Tiling:
    """A block has `thr_m` × `thr_n` threads; each holds `val_n` vectors of `vec` values from `val_m` rows.

    The `cluster` blocks that share a row take turns along it, a vector to each thread. A row that does not
    fit is read twice, in `chunks`.
    """

    cols: int
    alignment: str
    thr_m: int
    thr_n: int
    val_m: int
    val_n: int
    vec: int
    cluster: int

    @property
    def threads(self) -> int:
        return self.thr_m * self.thr_n

    @property
    def peel(self) -> int:
        return peel_of(self.cols, self.vec, self.alignment)

    @property
    def stride(self) -> int:
        """Columns from one of a thread's vectors to its next."""
        return self.cluster * self.thr_n * self.vec

    @property
    def chunks(self) -> int:
        return ceil_div(self.cols + self.peel - 1, self.val_n * self.stride)

    @property
    def period(self) -> int:
        """Rows from one of a thread's rows to its next. Rows `peel` apart are aligned alike."""
        return self.thr_m if self.val_m == 1 else max(self.thr_m, self.peel)

    def blocks(self, rows: Any) -> Any:
        return ceil_div(rows, self.period * self.val_m) * (self.period // self.thr_m * self.cluster)

    def at_edge(self, index: int) -> bool:
        """Whether some thread's vector of this index may reach outside the row."""
        if self.chunks > 1:
            return True
        if self.alignment == "aligned":
            return (index + 1) * self.stride > self.cols
        # A shifted read takes one piece more than it uses.
        return index * self.stride < self.peel - 1 or (index + 1) * self.stride + self.vec > self.cols

"""The loader of 4-bit weights, which it widens in registers for WGMMAs that take A from there.

TMA brings the weights as it does 16-bit ones, in rows of `tile_k` / 2 bytes, and `tables` their scales.

WGMMAs and ordinary instructions hold each other up at the register file, so their times largely add, in any
order. What counts is the number of instructions. A warpgroup therefore simply widens a k-block, multiplies it
and waits, while the others do likewise.
"""

from functools import cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from tuner.kernels.common.vectors import TYPES, vector, when
from tuner.kernels.formats import RUN
from tuner.kernels.grouped.hopper import epilogue, operands, ptx, ring
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.loaders import half, tables, widening
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.traits import Traits

box_rows, scale_sources, copy_scales = half.box_rows, tables.sources, tables.copy


class _Product(NamedTuple):
    """What all stages of a tile share. Addresses count from a stage's weights."""

    instruction: Any
    sums: cute.Tensor
    x: cute.Tensor
    values: Int32  # where this thread starts to read
    scales: list[Any]  # the `tables.places` of each box


def _per_item(t: Traits) -> int:
    return TYPES[t.weight_dtype].width // 4


def map_weights(t: Traits, w: cute.Tensor) -> Any:
    return half.map_weights(t, w, t.tile.k // _per_item(t))


def box_coordinates(t: Traits, a: Arguments, tile: Tile, box: Any, k: Int32) -> list[Any]:
    return half.box_coordinates(t, a, tile, box, k >> _per_item(t).bit_length() - 1)


def _swizzled(t: Traits, row: Int32, run: Any) -> Int32:
    """TMA permutes the 16-byte vectors of a row by the number of its 128-byte line."""
    start = row * t.smem.weight_pitch
    return start + ((start >> 3) & (t.smem.weight_pitch - 16) ^ 16 * run)


def begin(t: Traits, a: Arguments, tile: Tile, sums: Any, part: Any, rows: int, stage: Int32) -> Any:
    """What `multiply` needs for a tile of `rows`. It has nothing to carry along but a placeholder."""
    places = (warpgroup.OperandSource.RMEM, OperandMajorMode.K, OperandMajorMode.K)
    instruction = warpgroup.MmaF16BF16Op(TYPES[t.format.dtype], Float32, (BOX, rows, 16), *places)
    mma = cute.make_tiled_mma(instruction)
    x = mma.make_fragment_B(mma.get_slice(0).partition_B(operands.shared_rows(t, rows)))
    warp_row, lane = part * (t.tile.boxes * BOX) + 16 * (epilogue.thread() >> 5), epilogue.thread() & 31
    row = warp_row + (lane >> 2)
    values = _swizzled(t, warp_row + (lane & 15), lane >> 4) if t.format.repacked else _swizzled(t, row, 0)
    scales = [tables.places(t, a, tile, row + BOX * box) for box in range(t.tile.boxes)]
    return _Product(instruction, half.used_sums(t, sums, rows), x, ptx.opaque(values), scales), stage


def _read_values(t: Traits, product: _Product, weights: Int32, k_block: int) -> list[Any]:
    """For each box, this thread's words of its two rows of the k-block's first run, then of its second."""

    def address(box: int, run: int, row: int) -> Int32:
        return weights + (product.values ^ 16 * (2 * k_block + run)) + (BOX * box + row) * t.smem.weight_pitch

    def of_box(box: int) -> list[Any]:
        if t.format.repacked:
            return [[word] for word in ptx.load_matrices(address(box, 0, 0))]
        return [list(ptx.load("shared", address(box, run, row), 4)) for run in (0, 1) for row in (0, 8)]

    return [of_box(box) for box in range(t.tile.boxes)]


@cute.jit
def _changed_if(condition: Boolean, change: Constexpr[Any], words: Any) -> Any:
    if condition:
        words = change(words)
    return words


def _widener(t: Traits, product: _Product, weights: Int32, k: Int32) -> Any:
    """A function from a k-block's `_read_values` to the four pairs that each of those stands for."""
    form, byte = t.format, epilogue.thread() & 3
    items = [tables.read(t, weights, places, k) for places in product.scales]
    factors = [[widening.factors(form, *four) for four in box] for box in items]

    @cache
    def from_owner(box: int, group: int) -> list[Int32]:
        return [ptx.from_quad(word, group % 4) for word in factors[box][group // 4]]

    def each(k_block: int, values: Any, convert: Any) -> Any:
        groups = [(2 * k_block + run) * RUN // form.group for run in (0, 1)]
        return [
            [convert(words, box, groups[place // 2], place % 2) for place, words in enumerate(of_box)]
            for box, of_box in enumerate(values)
        ]

    def scaled(words: Any, box: int, group: int, row: int) -> list[Int32]:
        return widening.widen(form, words, byte, row, from_owner(box, group))

    if not widening.may_exceed(form):
        return partial(each, convert=scaled)
    excess = [[widening.excess(*four) for four in box] for box in items]
    exceeds = cute.arch.vote_any_sync(reduce(or_, (word for box in excess for word in box)) != 0)

    def enlarged(pairs: Any, box: int, group: int, row: int) -> list[Int32]:
        further = ptx.from_quad(widening.further_factors(excess[box][group // 4]), group % 4)
        return [ptx.multiply_pairs(form.dtype, pair, further, row) for pair in pairs]

    return lambda k_block, values: _changed_if(
        exceeds, partial(each, k_block, convert=enlarged), each(k_block, values, scaled)
    )


def _operand(t: Traits, pairs: Any, step: int) -> cute.Tensor:
    """The A of each box for one of a k-block's four steps."""
    run, first = step // 2, 2 * (step % 2)
    words = [box[2 * run + row][first + pair] for box in pairs for pair in (0, 1) for row in (0, 1)]
    registers = cute.make_rmem_tensor(len(words), Int32)
    registers.store(vector(words))
    values = cute.recast_ptr(registers.iterator, dtype=TYPES[t.format.dtype])
    return cute.make_tensor(values, cute.make_layout(((2, 2, 2), t.tile.boxes)))


def multiply(t: Traits, a: Arguments, product: Any, state: ring.State, k: Int32, carried: Int32) -> Int32:
    weights = operands.weights_address(t, a, state.stage)
    widen = _widener(t, product, weights, k)

    def add(k_block: int, values: Any) -> None:
        """This k-block and all that follow. The second half of a stage may lie past the end of K."""
        atom, pairs = cute.make_mma_atom(product.instruction), widen(k_block, values)
        steps = [_operand(t, pairs, step) for step in range(4)]
        warpgroup.fence()
        for step, operand in enumerate(steps):
            atom.set(warpgroup.Field.ACCUMULATE, True if k_block or step else k > 0)
            x = product.x[None, None, step, state.stage * t.k_blocks + k_block]
            cute.gemm(atom, product.sums, operand, x, product.sums)
        warpgroup.commit_group()
        if (following := k_block + 1) == t.k_blocks:
            warpgroup.wait_group(0)
            return
        rest = partial(add, following, _read_values(t, product, weights, following))
        warpgroup.wait_group(0)
        if 2 * following == t.k_blocks:
            when(k + following * t.format.k_block < a.x.shape[1], rest)
        else:
            rest()

    add(0, _read_values(t, product, weights, 0))
    ring.release(t, state.stage)
    return carried


def end(t: Traits, carried: Int32) -> None:
    """Each stage has been released already."""

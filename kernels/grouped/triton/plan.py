"""What a binary is compiled for. Sizes and strides are read at run time, so one serves many models."""

from dataclasses import dataclass

from tuner.kernels.formats import FORMATS, ROW_FORMATS
from tuner.kernels.fp8.format import BLOCK
from tuner.kernels.grouped.kinds import preacts_per_column, weight_format
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.problem import Problem
from tuner.spec.support import capability

SEARCHED_EXPERTS = (256, 1024)
"""How many offsets a block reads at a time: the smaller number if that covers all experts."""


@dataclass(frozen=True)
class Plan:
    """Triton keys its disk cache on this record's text, so whatever a kernel reads must be a field."""

    kind: str
    activation: str | None
    layout: str | None
    gated: bool
    is_fp16: bool
    """Whether a 16-bit `bias`, `alpha` or `prob` is fp16, and not bf16."""
    w_major: str
    gathered: str | None
    """The operand of a weight gradient whose rows `gather` picks."""
    tile_m: int
    tile_n: int
    """Weight rows in a tile. A GLU's tile holds the gates and the ups of half as many columns."""
    tile_columns: int
    parts: int
    """Tiles that a block multiplies one after the other, so as to quantise 128 columns with few registers."""
    tile_k: int
    step_k: int
    """The depth of one `tl.dot`: all of `tile_k`, but in FP8 one block of a scale."""
    run: int
    """Gates that follow one another in a GLU's tile, before their ups."""
    paired: bool
    """Whether a tile's weight rows come from two places, as the gates and the ups of `halves` do."""
    ragged_n: bool
    ragged_k: bool
    """Whether the last tile is cut short, and so needs masks."""
    swap_below: int
    """WGMMA and tcgen05 need a left operand 64 rows high, so in lower tiles the weights go on the left."""
    short_tiles: bool
    """Whether a group's last tile has a loop of half the height, for when that is enough."""
    scale_stages: int | None
    """If given, FP8 scales are loaded ahead like the operands, which pays where they are gathered."""
    format: str | None
    """The format of the weights, if their blocks lie within a row."""
    block: int
    """The values of such a block."""
    per_item: int
    """The values in an item of the tensor that stores them."""
    widened: bool
    """Whether they are turned to 16 bits, as the tensor cores cannot take them."""
    awaits: bool
    """Whether each step must wait for its WGMMA, which reads an operand from registers."""
    aligned: bool
    """Whether every row starts and ends on 16 bytes."""
    searched_experts: int
    pdl: bool


def value_bytes(problem: Problem) -> tuple[float, float]:
    """The bytes of a value of x, and of w."""
    return FORMATS[problem["dtype"]].bits / 8, FORMATS[weight_format(problem)].bits / 8


def is_native(problem: Problem, device: Device) -> bool:
    """Whether the tensor cores apply the block scales themselves, as Blackwell's do."""
    return problem["dtype"] in ("mxfp8", "mxfp4", "nvfp4") and capability(device.arch) >= 100


def is_widened(problem: Problem, device: Device) -> bool:
    """Whether the kernel turns quantised values to 16 bits before it multiplies them."""
    return (
        weight_format(problem) in ROW_FORMATS
        and problem["dtype"] != "int8"
        and not is_native(problem, device)
    )


def multiplies_from_shared_memory(device: Device) -> bool:
    """As WGMMA and tcgen05 do. Other tensor cores take both operands from registers."""
    return 90 <= capability(device.arch) < 120


def searched_experts(problem: Problem) -> int:
    few, many = SEARCHED_EXPERTS
    return few if problem["experts"] <= few else many


def tile_columns(kind: str, config: Config, problem: Problem) -> int:
    return int(config["tile_n"] // (preacts_per_column(problem["activation"]) if kind == "glu" else 1))


def quantises_in_tile(kind: str, config: Config, problem: Problem) -> bool:
    """Whether a block's tiles hold just the 128 columns that share a scale, or whole smaller blocks."""
    if problem["dtype"] != "e4m3":
        return kind != "dglu" and tile_columns(kind, config, problem) >= 32
    return kind != "dglu" and config.get("parts", 1) * tile_columns(kind, config, problem) == BLOCK


def quantises_later(kind: str, config: Config, problem: Problem) -> bool:
    """Whether the result is quantised, and in a second pass."""
    return problem.get("out_dtype") == problem["dtype"] and not quantises_in_tile(kind, config, problem)


def accumulators(config: Config, problem: Problem) -> int:
    """The registers of a thread's sums. FP8 has a second set, for the products that are not yet scaled."""
    each = config["tile_m"] * config["tile_n"] // (32 * config["warps"])
    return int(2 * each if problem["dtype"] == "e4m3" else each)


def shared_bytes(config: Config, problem: Problem, device: Device) -> int:
    """Only where the tensor cores read shared memory themselves does the stage in use stay there."""
    in_place = multiplies_from_shared_memory(device)
    x_size, w_size = value_bytes(problem)
    stage = (config["tile_m"] * x_size + config["tile_n"] * w_size) * config["tile_k"]
    further = config["stages"] * 4 * config["tile_m"] * config["tile_k"] // BLOCK  # for scales
    if is_widened(problem, device):  # Whatever is widened may pass through it again, as may its scales.
        further = 2.25 * (config["tile_m"] * (x_size < 2) + config["tile_n"]) * config["tile_k"]
    return int((config["stages"] - (not in_place)) * stage + further + 256)


def resident_blocks(config: Config, problem: Problem, device: Device) -> int:
    """The blocks that fit on one multiprocessor, if a thread has 40 registers beside its accumulators."""
    held = accumulators(config, problem) * (1.25 if "parts" in config else 1)
    if is_widened(problem, device):
        held += config["tile_n"] * config["tile_k"] / (32 * config["warps"])
    by_registers = 2048 // (config["warps"] * max(held + 40, 96))
    return int(max(1, min(by_registers, device.smem_bytes // shared_bytes(config, problem, device))))


def make_plan(kind: str, config: Config, problem: Problem, device: Device, pdl: bool) -> Plan:
    fp8, layout = problem["dtype"] == "e4m3", problem.get("layout")
    columns, parts = tile_columns(kind, config, problem), config.get("parts", 1)
    form = ROW_FORMATS.get(weight_format(problem))
    swap_below = 64 if multiplies_from_shared_memory(device) and config["tile_n"] >= 64 else 0
    widened = is_widened(problem, device)
    if swap_below and (is_native(problem, device) or (widened and problem["w_major"] == "k")):
        swap_below = 512  # Only the left operand can come from registers, and block scales need it 128 high.
    # WGMMA takes int8 only with K contiguous, so other weights are turned on their way through registers.
    from_registers = widened or (form is not None and problem["w_major"] == "n")
    return Plan(
        kind="plain" if kind == "quant" else kind,
        activation=problem.get("activation"),
        layout=layout,
        gated=preacts_per_column(problem.get("activation")) == 2,
        is_fp16="fp16" in (problem["dtype"], problem.get("out_dtype")),
        w_major=problem.get("w_major", "n"),
        gathered=problem.get("gathered"),
        tile_m=config["tile_m"],
        tile_n=config["tile_n"],
        tile_columns=columns,
        parts=parts,
        tile_k=config["tile_k"],
        step_k=BLOCK if fp8 else config["tile_k"],
        run={"interleaved": 1, "blocks32": 32}.get(str(layout), columns),
        paired=columns < config["tile_n"] and layout == "halves",
        ragged_n=problem["k" if kind == "wgrad" else "n"] % (parts * columns) > 0,
        ragged_k=kind == "wgrad" or problem["k"] % config["tile_k"] > 0,
        swap_below=swap_below,
        short_tiles=config["short_tiles"],
        scale_stages=config["stages"] if fp8 and problem["gather"] and config["tile_m"] >= 64 else None,
        format=weight_format(problem) if form else None,
        block=problem.get("group", form.block if form else 1),
        per_item=(16 if "w_repacked" in problem else 8) // form.bits if form else 1,
        widened=widened,
        # The interpreter, which has no assembly, is known by its lack of dependent launch.
        awaits=pdl and capability(device.arch) == 90 and from_registers,
        aligned=problem["aligned"],
        searched_experts=searched_experts(problem),
        pdl=pdl,
    )

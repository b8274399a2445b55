"""What the tuner must know of a serving engine. Only a worker ever imports the engine itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tuner.integrations.engines.tables import Table, read_table
from tuner.kernels.fp8.format import BLOCK
from tuner.spec import loaded
from tuner.spec.config import Config
from tuner.spec.errors import TunerError
from tuner.spec.problem import Problem

if TYPE_CHECKING:
    from torch import Tensor

_FILE_DTYPES = {"e4m3": "fp8_w8a8", "int4": "int4_w4a16"}


class EngineError(TunerError):
    """An engine is missing, or is not what its adapter was written for."""


class Blocks(NamedTuple):
    """The slots, each a token's choice of an expert, in blocks that have one expert each."""

    slots: Tensor | None
    """Each block is padded with the number of slots. None if every slot is a block of its own."""
    experts: Tensor
    """Each block's expert, or -1 for one of another rank."""
    rows: Tensor
    """How many of `slots` are in a block."""


class Product(NamedTuple):
    """One of the layer's two launches. The second takes a row for each slot, and weighs it."""

    is_second: bool
    x: Tensor
    w: Tensor
    out: Tensor
    x_scale: Tensor | None
    w_scale: Tensor | None
    w_zero: Tensor | None
    bias: Tensor | None
    choices: Tensor
    choice_weights: Tensor
    blocks: Blocks


class Engine(ABC):
    """The adapter for one engine. A `folder` is any that the engine's environment variable could name."""

    name: str
    title: str
    release: str
    """The release that this adapter was checked against."""
    variable: str
    """The environment variable that names a folder of config files."""
    backend_flag: str
    """The server's option that makes it run the Triton kernel."""
    kernel_module: str
    fuses_shared_experts = False
    mixes_tp_and_ep = False

    @property
    def installed(self) -> bool:
        return loaded.find(self.name) is not None

    def source(self, name: str) -> loaded.Module:
        """One of the engine's modules, which is not imported."""
        if not self.installed:
            raise EngineError(
                f"{self.title} is not installed, and the kernel to tune is its own: "
                f"run this in {self.title}'s environment, or `pip install {self.name}=={self.release}`"
            )
        if not ((module := loaded.find(name)) and module.path):
            raise self.changed(f"it has no module {name}")
        return module

    def changed(self, cause: str) -> EngineError:
        return EngineError(
            f"the MoE interface of this {self.title} has changed from that of {self.release} ({cause}): "
            f"install {self.name}=={self.release}, or a newer cutedsl-tuner"
        )

    @abstractmethod
    def file_name(self, problem: Problem) -> str: ...

    @abstractmethod
    def bundled_folder(self) -> Path: ...

    def read(self, folder: Path, problem: Problem) -> Table:
        """The configs that the engine would take from this folder."""
        return read_table(folder / self.file_name(problem))

    def files(self, problem: Problem, table: Table, toolchain: str) -> dict[Path, Table]:
        """The files that hold these configs, by their path in a folder."""
        return {Path(self.file_name(problem)): table}

    def hidden_files(self) -> dict[Path, Path]:
        """The bundled files that setting the variable hides, by the path in a folder that restores each."""
        return {}

    def is_measurable(self, problem: Problem) -> bool:
        """Whether `multiply` runs what the engine would at this size. Otherwise its own config stays."""
        return True

    def completed(self, config: Config, problem: Problem) -> dict[str, Any]:
        """The one spelling of a config, with all the knobs that the kernel requires."""
        return dict(config)

    @abstractmethod
    def padded_slots(self, problem: Problem, block: int) -> int | None:
        """The length that the engine gives `Blocks.slots`, or None if it does without."""

    @abstractmethod
    def bins(self, problem: Problem, experts: Tensor) -> Tensor:
        """What the engine sorts each slot by, or -1 to drop it. This rank's experts are numbered first."""

    def sorts_rows(self, config: Config) -> bool:
        """Whether the rows between the two products are in the order of `Blocks.slots`."""
        return False

    @abstractmethod
    def specialisation(self, problem: Problem, block: int) -> tuple[object, ...]:
        """All that a binary takes from the token count. Counts that agree in it share their binaries."""

    @abstractmethod
    def ask_file_name(self, problem: Problem) -> str:
        """The engine's own answer, for the first GPU."""

    @abstractmethod
    def ask_default(self, problem: Problem) -> Config:
        """The config that the engine runs when it finds no file."""

    @abstractmethod
    def multiply(self, product: Product, config: Config, problem: Problem) -> None:
        """Launch the engine's kernel through its own host code."""


def slot_count(problem: Problem) -> int:
    return int(problem["tokens"] * problem["top_k"])


def integer_class(value: int) -> tuple[bool, bool]:
    """What Triton specialises an integer argument on."""
    return value == 1, value % 16 == 0


def file_dtype(problem: Problem) -> str | None:
    return _FILE_DTYPES.get(problem["weights"])


def block_shape(problem: Problem) -> list[int] | None:
    """The weights along N and K that share a scale, as both engines write it."""
    return {"e4m3": [BLOCK, BLOCK], "int4": [0, problem["group"]]}.get(problem["weights"])


def name_of_file(problem: Problem, width: int) -> str:
    parts = {"E": problem["experts"], "N": width, "device_name": problem["device_name"]}
    parts |= {"dtype": file_dtype(problem), "block_shape": problem["weights"] == "e4m3" and [BLOCK, BLOCK]}
    return ",".join(f"{name}={value}" for name, value in parts.items() if value) + ".json"


def shared_arguments(product: Product, problem: Problem) -> dict[str, Any]:
    """The arguments that the launchers of both engines take, under the same names."""
    import triton.language as tl

    return {
        "A": product.x,
        "B": product.w,
        "C": product.out,
        "B_scale": product.w_scale,
        "sorted_token_ids": product.blocks.slots,
        "expert_ids": product.blocks.experts,
        "num_tokens_post_padded": product.blocks.rows,
        "mul_routed_weight": product.is_second,
        "top_k": 1 if product.is_second else problem["top_k"],
        "compute_type": tl.bfloat16 if problem["dtype"] == "bf16" else tl.float16,
        "use_int8_w8a16": False,
        "use_int4_w4a16": problem["weights"] == "int4",
        "block_shape": block_shape(problem),
    }


def fp8_arguments(product: Product, problem: Problem) -> dict[str, Any]:
    """The further arguments of a launcher that can also take quantised activations."""
    flags = {"use_int8_w8a8": False, "per_channel_quant": False}
    return {"A_scale": product.x_scale, "use_fp8_w8a8": problem["weights"] == "e4m3", **flags}

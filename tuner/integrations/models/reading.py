"""From a model's files to its experts layers: as transformers builds them, wherever it can."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuner.integrations.models.files import read_files
from tuner.integrations.models.quantisation import Quantisation, read_quantisation
from tuner.integrations.models.sizes import Experts, read_by_names, text_config
from tuner.kernels.fp8.format import BLOCK
from tuner.kernels.moe.shapes import Layer
from tuner.spec.errors import InputError
from tuner.spec.problem import Field

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    experts: list[Experts]
    dtype: str
    """The type of the activations."""
    quantisation: Quantisation | None

    def quantisation_of(self, experts: Experts) -> Quantisation | None:
        return self.quantisation if experts.quantised else None

    def on_one_rank(self, experts: Experts, tp: int, ep: int) -> Layer:
        """The part of the layer that one rank holds, in the checkpoint's number format."""
        layer, quantisation = experts.layer, self.quantisation_of(experts)
        if layer.experts % ep:
            raise InputError(f"its {layer.experts} experts do not split among ep={ep} ranks: give a divisor")
        if layer.width % tp:
            raise InputError(
                f"its expert width of {layer.width} does not split among tp={tp} ranks: give a divisor"
            )
        part = replace(layer, experts=layer.experts // ep, width=layer.width // tp, dtype=self.dtype, ep=ep)
        if quantisation is None or quantisation.format is None:
            return part
        block = quantisation.group or BLOCK
        if tp > 1 and part.width % block:
            raise InputError(
                f"tp={tp} would cut the {quantisation.format} blocks of {block} in its expert width of "
                f"{layer.width}: use --ep, or fewer ranks"
            )
        # Quantised weights are stored with K contiguous, however the model holds 16-bit ones.
        part = replace(part, transposed=False, fp8=not quantisation.four_bits)
        if quantisation.format == "int4":
            return replace(part, format="int4", group=block, zero=quantisation.zero_points)
        if part.fp8:
            return part
        return replace(part, format=quantisation.format, alpha=quantisation.format == "nvfp4")


@contextmanager
def opened(model: str | os.PathLike[str], dequantize: bool, **counts: int) -> Iterator[Model]:
    """The model that is given as a file, a folder or a hub id. Errors about it get the name of its file."""
    for name, value in counts.items():
        Field(name, maximum=2**30).read(value)
    files = read_files(model)
    try:
        quantisation = None if dequantize else read_quantisation(files.config, files.quant_config)
        # A float32 checkpoint runs here once it is cast, or under autocast, nearly always to bfloat16.
        parts = (text_config(files.config), files.config)
        stored = [part.get(name) for part in parts for name in ("dtype", "torch_dtype")]
        dtype = "fp16" if next(filter(None, stored), None) == "float16" else "bf16"
        experts = _experts(files.path, files.config, quantisation)
        yield Model(experts, dtype, quantisation)
    except InputError as error:
        raise type(error)(f"{files.path}: {error}") from None


def _experts(path: Path, root: dict[str, Any], quantisation: Quantisation | None) -> list[Experts]:
    typed = [part for part in (root, text_config(root)) if isinstance(part.get("model_type"), str)]
    if not typed:
        return [read_by_names(root)]
    cause = "transformers is not installed"
    if find_spec("transformers"):
        from tuner.integrations.transformers.survey import knows, survey

        cause = f"transformers does not know the type {typed[0]['model_type']!a:.60}"
        if known := [part for part in typed if knows(part["model_type"])]:
            if found := survey(known[0], quantisation):
                return found
            cause = "transformers builds no experts for it that take experts_implementation"
    experts = read_by_names(root)
    _log.warning("%s: %s, so its layer is read by the usual names of the sizes", path, cause)
    return [experts]

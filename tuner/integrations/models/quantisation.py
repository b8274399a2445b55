"""Reads the number format of a checkpoint's experts from the settings that each quantiser writes."""

import fnmatch
import re
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NoReturn

from tuner.integrations.models.sizes import text_config
from tuner.kernels.formats import FOR_WEIGHTS, FORMATS
from tuner.kernels.fp8.format import BLOCK
from tuner.spec.errors import InputError, UnsupportedError

DEQUANTIZE = "add --dequantize if you load its weights in 16 bits"
COMPRESSED = "compressed-tensors"
_FP8 = {
    "fmt": ("e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"),
    "weight_block_size": ([BLOCK, BLOCK],),
    "activation_scheme": ("dynamic",),
}
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_PACKED = "pack-quantized"
_MODELOPT = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "MXFP4": "mxfp4"}
_ROUTED_EXPERTS = re.compile(r"\bexperts\b")


@dataclass(frozen=True)
class Quantisation:
    format: str | None
    """`e4m3` in blocks of 128 × 128, `mxfp4`, `nvfp4`, `int4`, or None for any other."""
    setting: tuple[str, Any]
    """The name and value that decide the format, for messages."""
    method: str = ""
    group: int = 0
    """Of 4-bit weights: the values along K that share a scale."""
    zero_points: bool = False
    unquantised: tuple[str, ...] = ()
    """The modules that stay in 16 bits, as the quantiser names them."""

    @property
    def four_bits(self) -> bool:
        return self.format in FOR_WEIGHTS

    @property
    def loads_packed(self) -> bool:
        """Whether `from_pretrained` keeps these experts in 4 bits for us."""
        return self.method in ("mxfp4", COMPRESSED) and self.format in ("mxfp4", "int4")

    def covers(self, module: str) -> bool:
        """Whether the experts module of this name in transformers is stored in the format."""
        try:
            if self.method == "fp8":
                from transformers.quantizers.quantizers_utils import should_convert_module

                return bool(should_convert_module(module, list(self.unquantised)))
            return not any(_names_experts(pattern, module) for pattern in self.unquantised)
        except re.error as error:
            raise InputError(
                f"{error.pattern!r:.60}, among its unquantised modules, is no regular expression: {error}"
            ) from None

    def misfit(self, hidden: int, width: int) -> str | None:
        """Why 4-bit experts of these sizes cannot be served, if so."""
        block = FORMATS[str(self.format)].block
        if self.group % block:
            return f"its groups of {self.group} are not a multiple of {block}"
        if hidden % self.group or width % self.group:
            return f"its sizes {hidden} and {width} are not both multiples of its group of {self.group}"
        return None

    def refuse(self, served: str) -> NoReturn:
        name, value = self.setting
        raise UnsupportedError(f"its {name} is {value!r:.60}, but {served}: {DEQUANTIZE}")


def read_quantisation(config: dict[str, Any], beside: dict[str, Any]) -> Quantisation | None:
    """None for a checkpoint in 16 bits. `beside` is the content of `hf_quant_config.json`."""
    text = text_config(config)
    names = ("quantization_config", "compression_config")
    found = (part.get(name) for name in names for part in (text, config))
    settings = next(filter(None, found), None)
    if settings is None:
        return _modelopt(beside, where=" in hf_quant_config.json")
    if not isinstance(settings, dict):
        raise InputError("its quantization_config is not a JSON object: give the model's config.json")
    if settings.get("dequantize"):
        return None
    method = settings.get("quant_method")
    if "quant_algo" in settings or "quantization" in settings:
        return _modelopt(settings, where="")
    if method == "modelopt" and beside:
        return _modelopt(beside, where=" in hf_quant_config.json")
    if method == "fp8":
        read = _fp8({"expert_dtype": text.get("expert_dtype"), **settings})
    elif method == "mxfp4":
        read = _fp4("mxfp4", ("quant_method", method))
    elif method in ("awq", "gptq"):
        zero_points = settings.get("zero_point", True) if method == "awq" else not settings.get("sym", True)
        read = _int4(settings.get("bits", 4), settings.get("group_size", 128), zero_points, method)
    elif method == COMPRESSED:
        read = _compressed(settings)
    else:
        read = Quantisation(None, ("quant_method", method))
    return replace(read, method=str(method), unquantised=_left_out(settings))


def _left_out(settings: dict[str, Any]) -> tuple[str, ...]:
    lists = [settings[name] for name in _SKIP_LISTS if isinstance(settings.get(name), list)]
    return tuple(map(str, chain(*lists)))


def _names_experts(pattern: str, module: str) -> bool:
    """Whether a regular expression, a wildcard or a name of the checkpoint's stands for these experts."""
    names = (module, f"{module}.0.down_proj")
    if pattern.startswith("re:"):
        return any(re.match(pattern.removeprefix("re:"), name) for name in names)
    if (layer := re.search(r"(?<!mtp\.)layers\.\d+\.", pattern)) and _ROUTED_EXPERTS.search(pattern):
        return layer[0] in module  # transformers renames the blocks of many models, but not their layers.
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def _modelopt(settings: dict[str, Any], where: str) -> Quantisation | None:
    """With no `quant_algo`, only the KV cache is quantised. With mixed precision, each layer has its own."""
    if isinstance(inner := settings.get("quantization"), dict):
        settings = inner
    algorithm, layers = settings.get("quant_algo"), settings.get("quantized_layers")
    if algorithm == "MIXED_PRECISION" and isinstance(layers, dict):
        of_experts = [layer for name, layer in layers.items() if _ROUTED_EXPERTS.search(name)]
        used = {str(layer.get("quant_algo") if isinstance(layer, dict) else layer) for layer in of_experts}
        algorithm = " and ".join(sorted(used))
    if not algorithm:
        return None
    name, setting = _MODELOPT.get(str(algorithm).upper()), (f"quant_algo{where}", algorithm)
    read = _fp4(name, setting) if name else Quantisation(None, setting)
    return replace(read, method="modelopt", unquantised=_left_out(settings))


def _fp8(settings: dict[str, Any]) -> Quantisation:
    if (experts := settings["expert_dtype"]) not in (None, "fp8"):  # DeepSeek-V4's may be in 4 bits.
        setting = ("expert_dtype", experts)
        return _fp4("mxfp4", setting) if experts == "fp4" else Quantisation(None, setting)
    for name, spellings in _FP8.items():
        if (value := settings.get(name, spellings[0])) not in spellings:
            return Quantisation(None, (name, value))
    return Quantisation("e4m3", ("quant_method", "fp8"))


def _fp4(name: str, setting: tuple[str, Any]) -> Quantisation:
    return Quantisation(name, setting, group=FORMATS[name].block)


def _int4(bits: Any, group: Any, zero_points: Any, method: str) -> Quantisation:
    if bits != 4:
        return Quantisation(None, ("number of bits", bits))
    if not (type(group) is int and group > 0):
        return Quantisation(None, ("group_size", group))
    return Quantisation("int4", ("quant_method", method), group=group, zero_points=bool(zero_points))


def _compressed(settings: dict[str, Any]) -> Quantisation:
    """Its groups of modules may each have a scheme. The experts' is one that names them, or every Linear."""
    other = Quantisation(None, ("quant_method", COMPRESSED))
    try:
        groups = list(settings["config_groups"].values())
        named = [group for group in groups if _ROUTED_EXPERTS.search(str(group.get("targets")))]
        (scheme,) = named or [group for group in groups if "Linear" in group.get("targets", ())] or groups
        weights, inputs = scheme["weights"], scheme.get("input_activations")
        kind, bits, group = weights["type"], weights["num_bits"], weights.get("group_size")
        in_blocks = weights.get("block_structure") == [BLOCK, BLOCK] and inputs["dynamic"]
    except (LookupError, TypeError, AttributeError, ValueError):
        return other
    if weights.get("actorder") in (True, "group", "dynamic"):  # A group's columns are then scattered.
        return Quantisation(None, ("actorder", weights["actorder"]))
    packing = scheme.get("format") or settings.get("format") or _PACKED
    if bits == 4 and not str(packing).endswith(_PACKED):
        return Quantisation(None, ("format", packing))
    if kind == "int" and not inputs:
        return _int4(bits, group, not weights.get("symmetric", True), COMPRESSED)
    if (kind, bits) == ("float", 4) and group in (16, 32):
        return _fp4("nvfp4" if group == 16 else "mxfp4", other.setting)
    return replace(other, format="e4m3") if (kind, bits) == ("float", 8) and in_blocks else other

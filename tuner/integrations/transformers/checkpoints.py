"""Loads 4-bit checkpoints with their experts still packed, for a model that asks for our implementation.

transformers picks a quantiser by the checkpoint's method alone, so the function that picks one is wrapped.
"""

from collections import defaultdict
from functools import wraps
from typing import Any

from torch import Tensor
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import AutoHfQuantizer, HfQuantizer
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from tuner.integrations.models.quantisation import COMPRESSED, Quantisation, read_quantisation
from tuner.integrations.transformers import conversions, hook
from tuner.integrations.transformers.packed import PackedExperts
from tuner.spec.errors import InputError

_own_choice = modeling_utils.get_hf_quantizer


def install() -> None:
    modeling_utils.get_hf_quantizer = _choose


@wraps(_own_choice)
def _choose(config: Any, quantization_config: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
    parts = (config, config.get_text_config(decoder=True))
    settings = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
    if settings and any(part._experts_implementation == hook.NAME for part in parts):
        plain = settings if isinstance(settings, dict) else settings.to_dict()
        stored = read_quantisation({"quantization_config": plain}, {})
        if stored and stored.loads_packed:
            merged = AutoHfQuantizer.merge_quantization_configs(settings, quantization_config)
            if not merged.dequantize:
                config.quantization_config = merged
                quantiser = (_Compressed if stored.method == COMPRESSED else _Packing)(merged)
                quantiser.stored = stored
                quantiser.validate_environment(device_map=device_map)
                return quantiser, config, device_map
    return _own_choice(config, quantization_config, device_map, *args, **kwargs)


class _Packing(HfQuantizer):
    """Puts `PackedExperts` where the files have 4-bit experts. gpt-oss's tensors then load as they are."""

    stored: Quantisation
    packed = False
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, **kwargs)
        modules = dict(hook.experts_modules(model))
        served = {name: self._packed(module) for name, module in modules.items()}
        for name, cause in served.items():
            if isinstance(cause, str):
                return self._leave(type(modules[name]).__name__, cause)
        if not kwargs.get("checkpoint_files"):
            return self._leave(type(model).__name__, "its weights do not come from files")
        self.packed = True
        candidates = {name: module for name, module in served.items() if not isinstance(module, str)}
        found = _tensors_for(candidates, model, self, kwargs["checkpoint_files"])
        for name, module in candidates.items():
            if any(f"{name}.{module.names[role]}" in found for role in ("gate_up", "down")):
                _check(name, module, found)
                model.set_submodule(name, module)
                _shard_alike(model, module)
        if not any(isinstance(module, PackedExperts) for module in model.modules()):
            self.packed = False
            self._leave(type(model).__name__, "its files have no packed experts that we can read")

    def _packed(self, module: Any) -> PackedExperts | str:
        """The module that takes this one's place, or the reason that none can."""
        gate = hook.gate_of(module)
        if isinstance(gate, str):
            return gate
        _, hidden, width = hook.sizes(module)
        return self.stored.misfit(hidden, width) or PackedExperts(module, gate, self.stored)

    def _leave(self, name: str, cause: str) -> None:
        """Give up on packed experts. This quantiser has no other way to load them, so it raises."""
        raise InputError(
            f"{name} cannot run on 4-bit experts, as {cause}: "
            "pass quantization_config=Mxfp4Config(dequantize=True)"
        )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        super()._process_model_after_weight_loading(model, **kwargs)
        for module in model.modules():
            if isinstance(module, PackedExperts):
                for argument, name in module.names.items():
                    if argument.endswith("_scale"):  # The loader makes every floating tensor trainable.
                        getattr(module, name).requires_grad_(False)
                module.repack()

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """What `save_pretrained` writes, unless that is only an adapter."""
        if not self.packed or getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        state = model.state_dict()
        for name, module in model.named_modules():
            if isinstance(module, PackedExperts):
                module.restore(state, prefix=f"{name}.")
        return state, {}


class _Compressed(_Packing, CompressedTensorsHfQuantizer):
    """The library keeps the dense layers. The experts' tensors are stacked as 16-bit weights would be."""

    def _leave(self, name: str, cause: str) -> None:
        hook.warn(f"{name} cannot run on 4-bit experts, as {cause}: they are left to transformers")

    def update_weight_conversions(self, weight_conversions: list[Any], *model: Any) -> list[Any]:
        stacking = [one for one in weight_conversions if self.packed and conversions.stacks_experts(one)]
        others = [one for one in weight_conversions if one not in stacking]
        ours = [new for one in stacking for new in conversions.for_packed(one)]
        return [*ours, *stacking, *super().update_weight_conversions(others, *model)]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """The library widens dense layers at the first call: too late for adapters and offloading.

        They become ordinary layers here, and the config says so. Packing them again for saving would round
        away a merged adapter.
        """
        from compressed_tensors.quantization import QuantizationMetadata

        super()._process_model_after_weight_loading(model, **kwargs)
        if not self.packed:
            return
        self.compressor.remove_decompression_hook(model)
        schemes = {
            name: getattr(module, "quantization_scheme", None) for name, module in model.named_modules()
        }
        if dense := [name for name, scheme in schemes.items() if scheme and scheme.weights]:
            settings: Any = self.quantization_config.quantization_config
            status = settings.quantization_status
            self.compressor.decompress_model(model)
            for name in dense:
                QuantizationMetadata.clear_quantization(model.get_submodule(name))
            settings.quantization_status, settings.ignore = status, [*(settings.ignore or ()), *dense]


def _tensors_for(
    modules: dict[str, PackedExperts], model: Any, quantiser: HfQuantizer, files: list[str]
) -> dict[str, list[Tensor]]:
    """For each tensor of these modules, those of the files that it is made of. Only headers are read."""
    wanted = {f"{name}.{key}": True for name, module in modules.items() for key in module.state_dict()}
    steps = get_model_conversion_mapping(model, None, quantiser)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    found = defaultdict(list)
    for file in files:
        for key, tensor in modeling_utils.load_state_dict(file, map_location="meta").items():
            name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            found[name].append(tensor)
    return dict(found)


def _check(module_name: str, module: PackedExperts, found: dict[str, list[Tensor]]) -> None:
    """transformers would leave a missing tensor uninitialised, and take a short one as it is."""
    for argument, name in module.names.items():
        parameter, tensors = getattr(module, name), found.get(f"{module_name}.{name}", [])
        count, dtype = parameter.numel(), parameter.dtype
        if argument.endswith("_zero"):  # The files pack eight of these into a word, as they do the weights.
            count, dtype = count // 8, module.down_proj.dtype
        given, types = sum(tensor.numel() for tensor in tensors), {tensor.dtype for tensor in tensors}
        if given != count or not (dtype.is_floating_point or types == {dtype}):
            of_types = "".join(f" of {one}" for one in types)
            raise InputError(
                f"the checkpoint has {given} values{of_types} for {module_name}.{name}, but its config "
                f"calls for {count} of {dtype}: check that the files are whole, and their quantization_config"
            )


def _shard_alike(model: Any, module: PackedExperts) -> None:
    """Under tensor or expert parallelism, each tensor is split as its 16-bit weights would be."""
    packed = [name for argument, name in module.names.items() if not argument.endswith("_bias")]
    for plan in (model._tp_plan or {}, model._ep_plan or {}):
        for pattern, style in list(plan.items()):
            parent, _, projection = pattern.rpartition(".")
            rules = {f"{parent}.{name}": style for name in packed if name.startswith(f"{projection}_")}
            if rules and parent.endswith(".experts"):
                plan |= rules
                if not any(hook.experts_modules(model)):  # transformers warns of a rule that matches nothing.
                    del plan[pattern]

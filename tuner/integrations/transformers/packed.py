"""An experts module whose weights stay in 4 bits: as the checkpoint holds them, or repacked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tuner.integrations.models.quantisation import COMPRESSED, Quantisation
from tuner.integrations.transformers import hook
from tuner.kernels.formats import REPACKED, gains_by_repacking
from tuner.ops import repack
from tuner.runtime.devices import describe
from tuner.spec.dtypes import torch_dtype

_REPACKED = torch_dtype(REPACKED)


class _Part(NamedTuple):
    """One of a projection's tensors, with the suffixes of its names in `moe_experts` and in a checkpoint."""

    argument_suffix: str
    stored_suffix: str
    row_shape: tuple[int, ...]
    dtype: torch.dtype


class PackedExperts(nn.Module):
    """Takes the place of a 16-bit experts module, on the meta device. It always runs on `moe_experts`.

    Each tensor is named after its projection and its suffix in the checkpoint, as in `down_proj_scales`.
    """

    def __init__(self, experts: Any, gate: hook.Arguments, stored: Quantisation) -> None:
        super().__init__()
        self.config = experts.config
        self.num_experts, hidden, width = hook.sizes(experts)
        self.options = {**gate, "format": stored.format}
        self.names: dict[str, str] = {}
        """For each tensor that `moe_experts` takes, the parameter that holds it."""
        self._as_stored: dict[str, tuple[str, torch.Size, torch.dtype]] = {}
        """For weights that are repacked: their name, shape and type in the checkpoint."""
        first, first_rows = ("gate_up_proj", 2 * width) if experts.has_gate else ("up_proj", width)
        for role, projection, rows, k in (
            ("gate_up", first, first_rows, hidden),
            ("down", "down_proj", hidden, width),
        ):
            for part in _parts(stored, k, experts.down_proj.dtype):
                empty = torch.empty(self.num_experts, rows, *part.row_shape, dtype=part.dtype, device="meta")
                parameter = nn.Parameter(empty, requires_grad=False)
                self._add(role + part.argument_suffix, projection + part.stored_suffix, parameter)
            if experts.has_bias:
                self._add(f"{role}_bias", f"{projection}_bias", getattr(experts, f"{projection}_bias"))
            if stored.format == "int4":  # The files give each matrix's shape, which saving needs again.
                count = 4 if projection == "gate_up_proj" else 2
                shapes = torch.empty(self.num_experts, count, dtype=torch.int64, device="meta")
                self.register_buffer(f"{projection}_shape", shapes)

    def _add(self, argument: str, name: str, parameter: nn.Parameter) -> None:
        self.names[argument] = name
        self.register_parameter(name, parameter)

    def repack(self) -> None:
        """Repack the weights where that is faster, unless they are offloaded, or shared out among ranks.

        They get a name of their own, so that no state dict mixes up the two orders. And they stay bytes, as
        NCCL sends no 16-bit integers.
        """
        for role in ("gate_up", "down"):
            stored = getattr(self, name := self.names[role])
            is_whole = type(stored) is nn.Parameter and not stored.is_meta
            if is_whole and gains_by_repacking(describe(stored.device)):
                values = repack(stored, self.options["format"]).view(torch.uint8)
                self._as_stored[role] = name, stored.shape, stored.dtype
                delattr(self, name)
                self._add(role, f"{name}_repacked", nn.Parameter(values, requires_grad=False))

    def restore(self, state: dict[str, Tensor], prefix: str) -> None:
        """Turn a state dict's repacked weights into the checkpoint's. The GPU may have no room for those."""
        for role, (name, shape, dtype) in self._as_stored.items():
            repacked = state.pop(prefix + self.names[role]).view(_REPACKED)
            values = repack(repacked, self.options["format"], undo=True)
            state[prefix + name] = values.cpu().view(dtype).view(shape)

    # Some blocks' initialisers reach for these two, and pass over them once they are loaded.
    @property
    def gate_up_proj(self) -> Any:
        return getattr(self, self.names["gate_up"])

    @property
    def down_proj(self) -> Any:
        return getattr(self, self.names["down"])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        given = {argument: getattr(self, name) for argument, name in self.names.items()}
        for role in self._as_stored:
            given[role] = given[role].view(_REPACKED)
        dtype = hook.product_type(hidden_states, hidden_states)
        if dtype not in hook.HALF_TYPES:
            hook.warn(f"4-bit experts take 16-bit activations: they run in bfloat16, and not in {dtype}")
            dtype = torch.bfloat16
        return hook.run(self, given | self.options, dtype, hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts in {self.options['format']}"


def _parts(stored: Quantisation, k: int, dtype: torch.dtype) -> list[_Part]:
    """The tensors that hold one projection, whose rows have `k` weights. `dtype` is the model's."""
    groups = k // stored.group
    if stored.method != COMPRESSED:
        return [
            _Part("", "_blocks", (groups, 16), torch.uint8),
            _Part("_scale", "_scales", (groups,), torch.uint8),
        ]
    if stored.format == "mxfp4":
        return [
            _Part("", "_packed", (k // 2,), torch.uint8),
            _Part("_scale", "_scale", (groups,), torch.uint8),
        ]
    parts = [_Part("", "_packed", (k // 8,), torch.int32), _Part("_scale", "_scale", (groups,), dtype)]
    if stored.zero_points:
        parts.append(_Part("_zero", "_zero_point", (groups,), torch.uint8))
    return parts

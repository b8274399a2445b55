"""Between compressed-tensors' tensors for each expert and the stacked ones of `PackedExperts`, both ways."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, MergeModulelist, SplitModulelist, WeightConverter

from tuner.kernels.formats import nibbles


def stacks_experts(conversion: Any) -> bool:
    return (
        isinstance(conversion, WeightConverter)
        and isinstance(conversion.operations[0], MergeModulelist)
        and all("experts" in source and source.endswith(".weight") for source in conversion.source_patterns)
    )


def for_packed(conversion: WeightConverter) -> Iterator[WeightConverter]:
    """From the conversion of the 16-bit weights, one for each tensor that stands for them."""
    steps = [_Stack(), *conversion.operations[1:]]
    for suffix in ("_packed", "_scale", "_zero_point", "_shape"):
        copy = WeightConverter(
            [source + suffix for source in conversion._original_source_patterns],
            [target + suffix for target in conversion._original_target_patterns],
            steps + ([_ZeroPoints(pack=False)] if suffix == "_zero_point" else []),
        )
        copy.scope_prefix, copy.base_model_prefix = conversion.scope_prefix, conversion.base_model_prefix
        yield copy


class _Stack(MergeModulelist):
    @property
    def reverse_op(self) -> ConversionOps:
        return _Unstack()


class _Unstack(SplitModulelist):
    """In transformers 5.17 the base class drops every dimension of size 1, which spoils a single group."""

    def convert(self, input_dict: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        shape = _only(next(iter(input_dict.values()))).shape[1:]
        return {name: one.view(shape) for name, one in super().convert(input_dict, **kwargs).items()}


def _only(value: Tensor | list[Tensor]) -> Tensor:
    return value[0] if isinstance(value, list) else value


def _transposed(matrices: Tensor) -> Tensor:
    """`contiguous` would keep the odd stride of a dimension of size 1."""
    return matrices.mT.clone(memory_format=torch.contiguous_format)


class _ZeroPoints(ConversionOps):
    """In the files, the zero points of eight rows share a word. The kernels take a byte for each."""

    def __init__(self, pack: bool) -> None:
        self.pack = pack

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        ((name, value),) = input_dict.items()
        columns = _transposed(_only(value))  # (E, groups, rows)
        if self.pack:
            columns = (columns[..., ::2] | columns[..., 1::2] << 4).view(torch.int32)
        else:
            columns = nibbles(columns.view(torch.uint8))
        return {name: _transposed(columns)}

    @property
    def reverse_op(self) -> ConversionOps:
        return _ZeroPoints(not self.pack)

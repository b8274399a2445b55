"""What the public operator functions share: their `torch.library` form, their results, and their guards."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from tuner.spec.config import Config, config_key

_LIBRARY = torch.library.Library("tuner", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register the op that stands for an eager function while `torch.compile` traces, and return it.

    `run` is called with real tensors of any device, and `fake` gives the shapes of its results.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tuner::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.tuner, name).default


@lru_cache(maxsize=4096)
def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes contiguous outputs: on the current GPU as Inductor's code does, which skips the dispatcher."""
    anywhere = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    layout = tuple(shape), anywhere(device="meta").stride(), dtype
    here = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    index, current = device.index, torch._C._cuda_getDevice
    return lambda: here(*layout) if current() == index else anywhere()


def empty(beside: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """`beside.new_empty`, but quicker on a GPU. A subclass, such as a fake tensor, makes its own."""
    if beside.is_cuda and type(beside) is torch.Tensor:
        return allocator(shape, dtype, beside.device)()
    return beside.new_empty(shape, dtype=dtype)


def refuse_gradients(name: str, *tensors: torch.Tensor | None) -> None:
    """Raise if autograd would need a backward of this operator, which has none."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                raise NotImplementedError(
                    f"{name} has no backward, but an argument requires a gradient: "
                    "call it under torch.no_grad(), or detach the argument"
                )


@torch.compiler.assume_constant_result
def config_text(config: Config) -> str:
    """A forced config in a form that an op takes, and that `torch.compile` need not trace."""
    return config_key(config)

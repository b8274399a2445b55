"""The slow path, for tensors that a kernel cannot take as they lie."""

from typing import Any

import torch
from torch import Tensor

from tuner.spec.implementation import Launch
from tuner.spec.signature import Signature


def through_copies(launch: Launch, signature: Signature, call: Any) -> Launch:
    """For calls like this one, wraps `launch` so that it gets only contiguous tensors on 16 bytes."""
    given = {name: value for name, value in call._asdict().items() if isinstance(value, Tensor)}
    copied = [name for name, tensor in given.items() if not tensor.is_contiguous() or tensor.data_ptr() % 16]
    written = [name for name in copied if signature.by_name[name].is_written]

    def copying(args: Any) -> None:
        copies = {name: getattr(args, name).clone(memory_format=torch.contiguous_format) for name in copied}
        launch(args._replace(**copies))
        for name in written:
            getattr(args, name).copy_(copies[name])

    return copying if copied else launch

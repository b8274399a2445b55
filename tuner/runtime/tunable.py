"""An operator that is its own function: calling it runs the config chosen for the arguments."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tuner.runtime.dispatch import Dispatcher, items_of
from tuner.spec.config import Config, config_key
from tuner.spec.errors import InputError
from tuner.spec.operator import Launch, Operator


class Tunable(Operator):
    """An `Operator` with `shape`. Call an instance with the arguments of its case, by position."""

    @abstractmethod
    def shape(self, *args: Any) -> Mapping[str, object]:
        """The fields of a call. Raise here for arguments that the kernel cannot take.

        It runs once for each signature, so it may look at a tensor's sizes, strides, dtype, device and
        alignment to 16 bytes, but not at its values.
        """

    def __call__(self, *args: Any, config: Config | None = None) -> Any:
        import torch

        if torch.compiler.is_compiling():  # Left alone, Dynamo would trace its way into the database.
            return torch.compiler.disable(self.__call__)(*args, config=config)
        forced = None if config is None else config_key(config)
        try:
            signature = _signature(args, torch.Tensor), forced
            launch = self._dispatcher.launches.get(signature)
        except RuntimeError:  # A tensor has no strides or no address. `_plain` says so.
            launch = None
        except TypeError as error:
            raise InputError(
                f"{self.name} takes tensors, hashable values, and lists, tuples, dicts or dataclasses of "
                f"those: {error}"
            ) from None
        if launch is None:
            from tuner.runtime.tensors import is_plain

            tensors = _tensors(args, torch.Tensor)
            devices = {tensor.device for tensor in tensors}
            if len(devices) != 1:
                found = " and ".join(sorted(map(str, devices))) or "none"
                raise InputError(f"{self.name} needs its tensors on one device, but found {found}")
            if not all(map(is_plain, tensors)):
                return self(*_plain(self.name, args), config=config)
            launch = self._dispatcher.plan(signature, self.shape(*args), devices.pop(), config)
        return self._serve(launch, args) if config is None else launch(*args)

    def _serve(self, launch: Launch, args: tuple[Any, ...]) -> Any:
        """Run a launch that dispatch chose, as opposed to one that a sweep or the caller asked for."""
        return launch(*args)

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self)

    def __getstate__(self) -> dict[str, Any]:
        """Workers get the declaration, without this process's launches."""
        return {name: value for name, value in vars(self).items() if name != "_dispatcher"}


def _signature(values: Iterable[Any], tensor: Any) -> tuple[Any, ...]:
    """All that `shape` may look at. `tensor` is `torch.Tensor`, which this module must not import."""
    return tuple(
        [
            (
                type(value), value.shape, value.stride(), value.dtype, value.get_device(), value.is_neg(),
                value.is_conj(), (address := value.data_ptr()) and address % 16 + 1,
            )
            if isinstance(value, tensor)
            else (type(value), value)
            if (items := items_of(value)) is None
            else _signature(items, tensor)
            for value in values
        ]
    )  # fmt: skip


def _plain(name: str, value: Any) -> Any:
    """The value with only plain tensors in it: a kernel sees nothing but what lies at an address."""
    from torch import Tensor
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.utils._pytree import tree_map_only

    from tuner.runtime.tensors import is_plain, unreachable

    value = tree_map_only(AsyncCollectiveTensor, AsyncCollectiveTensor.wait, value)
    for tensor in _tensors(value, Tensor):
        if not is_plain(tensor):
            raise unreachable(name, "an argument", tensor)
    return value


def _tensors(value: Any, tensor: Any) -> list[Any]:
    if isinstance(value, tensor):
        return [value]
    return [found for item in items_of(value) or () for found in _tensors(item, tensor)]

"""A launch of an autotuned Triton kernel, as a call that the live tuner can run with any of its configs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tuner.integrations.triton import compiling
from tuner.integrations.triton.decorators import config_of, named
from tuner.integrations.triton.identity import Identity, is_interpreted, is_jit, jit_of
from tuner.live.arguments import dtypes_of
from tuner.live.call import Call, LiveOperator
from tuner.live.naming import function_name, storable
from tuner.live.signals import ignoring_errors
from tuner.measure.compiler import Binary
from tuner.spec.config import Config, config_key
from tuner.spec.entry import Entry


class TritonCall(Call):
    """`originals` are the `triton.Config`s that the pruner left, by key."""

    restores_itself = True

    def __init__(
        self,
        autotuner: Any,
        identity: Identity,
        originals: Mapping[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        where: torch.device,
    ) -> None:
        self._autotuner, self._args, self._kwargs = autotuner, args, kwargs
        self._originals = {
            id(config): (config, one) for one in originals.values() for config in [config_of(one)]
        }
        self._named = named(autotuner, args, kwargs)
        self._specializations: dict[str, compiling.Specialization | None] = {}
        # Triton's own hooks only zero and restore. With copies, the restoring is the tuner's.
        self._with_hooks = autotuner.user_defined_pre_hook or autotuner.user_defined_post_hook
        self.scratch, self.precisions = autotuner.restore_value, identity.precisions
        arguments = {name: self._named[name] for name in autotuner.arg_names if name in self._named}
        configs = [config for config, _ in self._originals.values()]
        super().__init__(
            LiveOperator(function_name(jit_of(autotuner).fn), identity.digest, ("triton",), configs),
            {name: value for name, value in arguments.items() if not is_jit(value)},
            {name: _key_value(arguments[name]) for name in autotuner.keys if name in arguments},
            dtypes_of(arguments),
            where,
        )

    def prepare(self) -> None:
        if not self._with_hooks:
            self._autotuner.pre_hook(self._named, reset_only=True)

    def go_without_copies(self) -> None:
        self._with_hooks = True

    def run(self, config: Config, inspect: Callable[[Any], None] | None = None) -> None:
        autotuner, (settings, arguments) = self._autotuner, self._hooked(config)
        if self._with_hooks:
            autotuner.pre_hook(arguments)
        failure = None
        try:
            with compiling.trials():
                autotuner.fn.run(*self._args, **self._kwargs, **settings)
            if inspect:
                inspect(None)
        except Exception as error:
            failure = error
            raise
        finally:
            if self._with_hooks:
                autotuner.post_hook(arguments, exception=failure)

    def binary(self, config: Config) -> Binary | None:
        if is_interpreted(jit_of(self._autotuner)):
            return None
        with ignoring_errors():  # Its trial meets the same error, and stores it.
            # The config's hook comes first, as it may set the block shape of a tensor descriptor.
            settings, _ = self._hooked(config)
            kwargs = {**self._kwargs, **settings, "warmup": True}
            wanted = compiling.probe(lambda: self._autotuner.fn.run(*self._args, **kwargs))
            is_first = not self._specializations
            self._specializations[config_key(config)] = wanted
            return wanted.binary(with_launcher=is_first) if wanted else None
        return None

    def launches(self, winner: Config) -> list[Any]:
        return compiling.launches_up_to(self._specializations.get(config_key(winner)))

    def served(self, entry: Entry, others: Iterable[Entry]) -> None:
        compiling.compile_ahead(entry, others)

    def _hooked(self, config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
        """Run the config's `pre_hook`, and return the config's keywords and all arguments by name."""
        _, original = self._originals[id(config)]
        settings = original.all_kwargs()
        arguments = {**self._named, **settings}
        if original.pre_hook:
            original.pre_hook(arguments)
        return settings, arguments


def _key_value(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    return f"{storable(value)}@{Identity(value).digest[:8]}" if is_jit(value) else value

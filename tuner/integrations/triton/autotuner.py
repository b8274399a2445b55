"""What every `Autotuner` does in place of its own `run`, once the drop-in is enabled."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
from triton import knobs
from triton.runtime import driver

from tuner.integrations.triton.call import TritonCall
from tuner.integrations.triton.decorators import by_key, config_of, does_not_fit, named, tuning_key
from tuner.integrations.triton.identity import Identity, is_interpreted, jit_of
from tuner.integrations.triton.launcher import launcher, run_with
from tuner.live.arguments import is_real
from tuner.live.call import LiveChoice
from tuner.live.choice import choose, choose_again, outside_dynamo
from tuner.live.gpu import is_capturing
from tuner.live.warm_up import Watch
from tuner.runtime.devices import describe
from tuner.runtime.notices import warn_once
from tuner.spec.config import config_key


class Takeover:
    """One autotuner's state. Its `cache` stays the authority, as libraries fill, read and clear that."""

    def __init__(self, autotuner: Any, stock_run: Callable[..., Any]) -> None:
        self.autotuner, self._stock_run = autotuner, stock_run
        self._lock = threading.RLock()
        self._interpreted = is_interpreted(jit_of(autotuner))
        self._forms: dict[tuple[Any, ...], tuple[Callable[[tuple[Any, ...]], Any], dict[Any, Any]]] = {}
        """For each way to pass the arguments: what picks out the tuning key's, and the warm launches."""
        self._by_model: dict[tuple[Any, ...], tuple[Any, dict[str, Any]]] = {}
        """For each tuning key: what was put into the cache for it, and the config of each model of GPU."""
        self._verdicts: dict[tuple[Any, ...], dict[str, bool]] = {}
        """For each tuning key that `is_winner` was asked about: its answer for each config."""
        self._watches: dict[tuple[Any, str], Watch] = {}
        """For each tuning key and model of GPU. While one is true, its calls are not warm."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        autotuner = self.autotuner
        tunes = len(autotuner.configs) > 1
        key_values, warm = self._forms.get(form := (tunes, len(args), *kwargs)) or self._new_form(form)
        values = (*args, *kwargs.values())
        device = 0 if self._interpreted else driver.active.get_current_device()
        signature = device, key_values(values), *[getattr(value, "dtype", None) for value in values]
        if found := warm.get(signature):
            key, cached, config, launch = found
            if cached is (autotuner.cache.get(key) if tunes else autotuner.configs[0]):
                autotuner.best_config = config
                return launch(device, args, kwargs, values)
        return outside_dynamo(self._first_run)(args, kwargs, warm, signature)

    def is_winner(self, config: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool | None:
        """For a subclass that picks and launches by itself. None where it must time the config."""
        if (where := self._where()) is None:
            return None
        key = tuning_key(self.autotuner, named(self.autotuner, args, kwargs))
        with self._lock:
            if key not in self._verdicts:
                originals = self._pruned(args, kwargs)
                choice = self._choose(originals, args, kwargs, where)
                if not choice.lasting or len(choice.keys) > 1:
                    return None
                self._verdicts[key] = {name: name in choice.keys for name in originals}
            return self._verdicts[key].get(config_key(config_of(config)))

    @cached_property
    def _identity(self) -> Identity | None:
        try:
            return Identity(self.autotuner)
        except Exception as error:
            name = self.autotuner.base_fn.__name__
            warn_once(name, f"cannot read the code of {name}, so Triton tunes it ({error!r:.200})")
            return None

    def _new_form(self, form: tuple[Any, ...]) -> tuple[Callable[[tuple[Any, ...]], Any], dict[Any, Any]]:
        tunes, count, *keywords = form
        names = self._names(count, keywords)
        positions = [position for position, name in enumerate(names) if tunes and name in self.autotuner.keys]
        # Without key arguments any constant will do, and `len` is the quickest function that gives one.
        return self._forms.setdefault(form, (itemgetter(*positions) if positions else len, {}))

    def _names(self, count: int, keywords: Iterable[str]) -> list[str]:
        """The names of `count` positional arguments, and then the keywords."""
        return [*[*self.autotuner.arg_names, *[""] * count][:count], *keywords]

    def _where(self) -> torch.device | None:
        """The device that runs the kernel, or None if the tuning must be left to Triton."""
        where = torch.device("cpu") if self._interpreted else driver.active.get_active_torch_device()
        readable = len(self.autotuner.configs) == 1 or self._identity
        return where if readable and where.type in ("cpu", "cuda") else None

    def _first_run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], warm: dict[Any, Any], signature: Any
    ) -> Any:
        """Launch a signature that `warm` lacks. It is added there once its key has a config."""
        autotuner = self.autotuner
        if (where := self._where()) is None:
            return self._stock_run(autotuner, *args, **kwargs)
        if len(autotuner.configs) == 1:
            key, cached, config = None, autotuner.configs[0], autotuner.configs[0]
        else:
            key, model = tuning_key(autotuner, named(autotuner, args, kwargs)), describe(where).name
            with self._lock:
                cached = autotuner.cache.get(key)
                ours, models = self._by_model.get(key, (None, {}))
                if (config := models.get(model) if cached is ours else cached) is None:
                    return self._settle(key, model, args, kwargs, where)
                if cached is ours and self._watches.get((key, model)):
                    return self._run_watched(key, model, args, kwargs, where)
        warm[signature] = key, cached, config, launcher(autotuner, config, self._names(len(args), kwargs))
        autotuner.best_config = config
        return run_with(autotuner, config, args, kwargs)

    def _settle(
        self,
        key: Any,
        model: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        where: torch.device,
    ) -> Any:
        """Choose the config of a new tuning key, and launch it."""
        autotuner, start = self.autotuner, time.time()
        originals = self._pruned(args, kwargs)
        resets = len(originals) > 1 and not is_capturing(where)
        while True:
            choice = self._choose(originals, args, kwargs, where)
            for name in choice.keys:
                config = autotuner.best_config = originals.pop(name)
                if resets:
                    autotuner.pre_hook(
                        named(autotuner, args, {**kwargs, **config.all_kwargs()}), reset_only=True
                    )
                try:
                    result = run_with(autotuner, config, args, kwargs)
                except Exception as error:
                    # Arguments outside the key can make a stored winner too big, and then the rest are tuned.
                    if not (does_not_fit(error) and originals and (choice.stored or name != choice.keys[-1])):
                        raise
                    continue
                if choice.lasting:
                    self._remember(key, model, config)
                    self._watches[key, model] = Watch(choice.blanks)
                    _announce(autotuner, key, choice, time.time() - start)
                return result

    def _run_watched(
        self, key: Any, model: str, args: tuple[Any, ...], kwargs: dict[str, Any], where: torch.device
    ) -> Any:
        """Launch a warm-up's winner, or if this call has values, the winner of a new tuning."""
        autotuner, watch, (_, models) = self.autotuner, self._watches[key, model], self._by_model[key]
        if not kwargs.get("warmup") and watch.sees_values(named(autotuner, args, kwargs), where):
            originals = self._pruned(args, kwargs)
            if len(originals) > 1 and self._identity:
                call = TritonCall(autotuner, self._identity, originals, args, kwargs, where)
                if name := choose_again(call, watch):
                    autotuner.cache[key] = models[model] = originals[name]
                    self._by_model[key] = originals[name], models
            autotuner.nargs = None
        autotuner.best_config = models[model]
        return run_with(autotuner, models[model], args, kwargs)

    def _pruned(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The `triton.Config`s that the autotuner's own pruning leaves, by key."""
        autotuner = self.autotuner
        autotuner.nargs = named(autotuner, args, {})
        originals = by_key(autotuner.prune_configs(dict(kwargs)))
        if conflicts := {name for one in originals.values() for name in one.kwargs if name in kwargs}:
            raise ValueError(
                f"Conflicting meta-parameters: {', '.join(sorted(conflicts))} are set by the autotuner"
            )
        return originals

    def _choose(
        self, originals: dict[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any], where: torch.device
    ) -> LiveChoice:
        if len(originals) == 1 or not self._identity:
            return LiveChoice(list(originals))
        call = TritonCall(self.autotuner, self._identity, originals, args, kwargs, where)
        return choose(call, may_run=not kwargs.get("warmup") and is_real(call.arguments))

    def _remember(self, key: Any, model: str, config: Any) -> None:
        autotuner = self.autotuner
        cached = autotuner.cache.setdefault(key, config)
        ours, models = self._by_model.get(key, (None, {}))
        self._by_model[key] = cached, {**(models if ours is cached else {}), model: config}
        autotuner.nargs = None


def _announce(autotuner: Any, key: Any, choice: LiveChoice, seconds: float) -> None:
    """Leave the attributes, and make the calls, by which Triton tells of a tuning."""
    config = autotuner.best_config
    autotuner.bench_time, autotuner.configs_timings = seconds, {config: [choice.time_us / 1000] * 3}
    if listener := getattr(knobs.autotuning, "listener", None):
        listener(
            fn=jit_of(autotuner),
            key=key,
            best_config=config,
            configs_timings=autotuner.configs_timings,
            duration=None if choice.stored else seconds,
            cache_hit=choice.stored,
        )
    if knobs.autotuning.print:
        print(f"tuner: {autotuner.base_fn.__name__} with key {key}, after {seconds:.2f}s: {config}")
